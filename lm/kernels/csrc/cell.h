// The cell that this library is built for. The build supplies generated_cell.h.
#pragma once
#include "functions.h"

namespace wordlm::cell {
#include "generated_cell.h"
}

namespace wordlm {
using cell::Cell;
}
