#include "core/kernels.h"

const char* lrn_bn::entries::device_fault() { return nullptr; }
