// safeq._C: the CUDA kernels.
#include "plans.h"

namespace safeq {

// One call launches the projection, the product and the sum of its splits.
void multiply(const Product& p, Stream stream) {
  if (p.projects) project(p, stream);
  (p.tile.tokens <= 16 ? multiply_few_rows : multiply_tiled)(p, stream);
}

static void run_fold(Product p, Address data, Address scales, Address tables, Address out,
                     Address A, Address B, float scaling, bool dithers, Address stream) {
  p.weight = located(p.weight, data, scales, tables);
  p.out = at(out);
  p.A = at(A);
  p.B = at(B);
  p.scaling = scaling;
  p.dithers = dithers;
  fold(p, at(stream));
}

}  // namespace safeq

PYBIND11_MODULE(_C, module) {
  safeq::bind_plans(module).def("fold", &safeq::run_fold);
  module.def("compiled_architecture", &safeq::compiled_architecture);
  module.def("built_version", &safeq::built_version);
  module.def("driver_version", &safeq::driver_version);
}
