/* One library that stands in for all of NVIDIA's. Each part relies on those before it. */

#include "state.h"

#include "memory.h"

#include "streams.h"

#include "kernels.h"

#include "device.h"
