#include "quant/Q4_K.wgsl"
