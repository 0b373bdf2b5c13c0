#include "quant/Q4_0.wgsl"
