#include "quant/IQ4_NL.wgsl"
