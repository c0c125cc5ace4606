// safeq._C: the CUDA kernels.
#include "bindings.h"

namespace safeq {

// One call launches the projection, the product and the sum of its splits.
void shared_matmul(const Launch& given, Stream stream) {
  Launch launch = given;
  bool projects = false;
  for (int i = 0; i < launch.count; ++i) projects |= launch.segments[i].projects;
  // A segment without an adapter may start beside the projection too.
  for (int i = 0; i < launch.count; ++i) launch.segments[i].projects = projects;
  if (projects) project(launch, stream);
  (launch.segments[0].tile.tokens <= 16 ? gemv : tiled_matmul)(launch, stream);
}

void matmul(const Matmul& p, Stream stream) { shared_matmul({{p}, 1, Activation::none}, stream); }

static void run_fold(Matmul p, Address data, Address scales, Address tables, Address out,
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
  safeq::bind_launchers(module).def("fold", &safeq::run_fold);
  safeq::bind_shared(module);
  module.def("compiled_architecture", &safeq::compiled_architecture);
  module.def("built_version", &safeq::built_version);
  module.def("driver_version", &safeq::driver_version);
}
