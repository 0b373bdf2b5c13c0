#include "quant/F16.wgsl"
