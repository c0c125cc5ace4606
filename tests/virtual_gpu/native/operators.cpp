// Values for CUDA operators. Each runs torch's own CUDA host code first, whose launches do nothing:
// that checks the arguments, allocates the results and advances the generator. Then the operator's
// CPU kernel is put on the stream, with aliases of the same addresses, which keep nothing alive.
#include <Python.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDAGuard.h>
#include <sys/mman.h>
#include <unistd.h>

#include <set>

#include "runtime.h"

PyObject* THPVariable_Wrap(const at::TensorBase&);

using namespace virtual_gpu;
using at::Tensor;
using c10::IValue;
using Stack = std::vector<IValue>;

extern "C" {
int64_t virtual_gpu_philox[2];  // the seed and offset of the operator that is running
// An operator gets values only if all that it writes is within these sizes.
int64_t virtual_gpu_most_floats = INT64_MAX, virtual_gpu_most_integers = INT64_MAX;
}

namespace {

enum Kind { opaque, transparent, on_host };

const at::ThreadLocalState* plain;  // no modes, no autocast, no autograd

Tensor alias(const c10::TensorImpl& t) {
  c10::InferenceMode ordinary(false);
  c10::Storage storage({}, t.storage().nbytes(),
                       {const_cast<void*>(t.storage().data()), c10::kCPU});
  auto result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKey::CPU,
                                                         t.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  result._set_conj(t.is_conj()), result._set_neg(t.is_neg());
  return result;
}

void zero_without_touching(char* start, size_t size) {
  size_t page = getpagesize(), head = std::min(size, -uintptr_t(start) % page);
  size_t whole = (size - head) / page * page;
  memset(start, 0, head);
  madvise(start + head, whole, MADV_DONTNEED);
  memset(start + head + whole, 0, size - head - whole);
}

template <class F>
IValue mapped(const IValue& value, F f) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(f(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(mapped(item, f));
  return list;
}

std::vector<Tensor> tensors_in(const Stack& values) {
  std::vector<Tensor> found;
  for (const IValue& value : values)
    if (value.isList())
      for (Tensor& t : tensors_in(value.toListRef().vec())) found.push_back(t);
    else found.push_back(value.isTensor() ? value.toTensor() : Tensor());
  return found;
}

struct Counting : OpenOperator {
  OpenOperator* outer = std::exchange(open_operator(), this);
  explicit Counting(bool opaque) : OpenOperator{opaque} {}
  ~Counting() { open_operator() = outer; }
};

// The CPU's generator plays the device's for one operator.
struct Seeded {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  Tensor state = generator.get_state();
  explicit Seeded(const at::PhiloxCudaState& p) {
    virtual_gpu_philox[0] = p.captured_ ? *p.seed_.ptr : p.seed_.val;
    virtual_gpu_philox[1] = p.captured_ ? *p.offset_.ptr + p.offset_intragraph_ : p.offset_.val;
    generator.set_current_seed(uint64_t(virtual_gpu_philox[0]) * 2654435761u +
                               virtual_gpu_philox[1] + 1);
  }
  ~Seeded() { generator.set_state(state); }
};

struct Operator : c10::OperatorKernel {
  c10::SafeKernelFunction real;
  c10::OperatorHandle cpu;
  Kind kind;
  bool random;

  Operator(const c10::OperatorHandle& op, c10::OperatorHandle cpu, Kind kind)
      : real(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)),
        cpu(cpu),
        kind(kind),
        random(op.hasTag(at::Tag::nondeterministic_seeded)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (open_operator() && open_operator()->opaque) return real.callBoxed(op, keys, stack);
    const auto& schema = op.schema();
    Stack arguments(stack->end() - schema.arguments().size(), stack->end());
    if (kind == on_host) return run_on_host(arguments, stack);
    std::optional<at::PhiloxCudaState> philox;
    if (random) philox = philox_of(arguments);
    Counting counted(kind == opaque);
    real.callBoxed(op, keys, stack);
    if (!counted.launches) return;

    Stack results(stack->end() - schema.returns().size(), stack->end()), written = results;
    for (size_t i = 0; i < arguments.size(); ++i)
      if (schema.is_mutable({c10::SchemaArgType::input, i})) written.push_back(arguments[i]);
    for (const Tensor& t : tensors_in(written))
      if (t.defined() &&
          t.numel() > (t.is_floating_point() ? virtual_gpu_most_floats : virtual_gpu_most_integers))
        return virtual_gpu_most_floats ? clear(schema, results) : void();

    at::ThreadLocalStateGuard guard(*plain);
    c10::DeviceIndex device = -1;
    bool waits = counted.waited;
    auto on_device = [&](const Tensor& t) {
      if (device < 0) device = t.get_device();
      return alias(*t.unsafeGetTensorImpl());
    };
    for (size_t i = 0; i < results.size(); ++i)
      results[i] = mapped(results[i], [&](const Tensor& t) {
        return t.is_cuda() && !schema.returns()[i].alias_info() ? on_device(t) : Tensor();
      });
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].isGenerator()) arguments[i] = IValue();
      if (arguments[i].isDevice()) arguments[i] = c10::Device(c10::kCPU);
      arguments[i] = mapped(arguments[i], [&](const Tensor& t) {
        if (t.is_cuda()) return on_device(t);
        if (t.dim() && virtual_gpu_device_of(t.storage().data()) == kPinned) return t;
        if (schema.is_mutable({c10::SchemaArgType::input, i})) return waits = true, t;
        Tensor copy = t.clone();  // a launch takes host values with it
        if (t.unsafeGetTensorImpl()->is_wrapped_number())
          copy.unsafeGetTensorImpl()->set_wrapped_number(true);
        return copy;
      });
    }
    // A copy between devices runs on the source's stream, and the other waits for it.
    std::set<c10::DeviceIndex> devices;
    for (const Tensor& t : tensors_in(arguments))
      if (int index = t.defined() ? virtual_gpu_device_of(t.storage().data()) : -1; index >= 0)
        devices.insert(index);
    if (devices.size() > 1)
      for (auto other : devices) c10::cuda::getCurrentCUDAStream(other).query(), waits = true;
    c10::cuda::CUDAGuard selected(device);
    auto stream = c10::cuda::getCurrentCUDAStream(device);
    C10_CUDA_CHECK(enqueue(stream, [=, this] { compute(arguments, results, philox); }));
    if (waits) stream.query();  // runs the work; the host code has counted its own wait
  }

  // Where small operators have values, they must not read old ones from a large result.
  static void clear(const c10::FunctionSchema& schema, const Stack& results) {
    for (size_t i = 0; i < results.size(); ++i)
      for (const Tensor& t : tensors_in({results[i]}))
        if (t.defined() && t.is_cuda() && !schema.returns()[i].alias_info())
          C10_CUDA_CHECK(enqueue(c10::cuda::getCurrentCUDAStream(t.get_device()),
                                 [at = t.storage().mutable_data(), size = t.storage().nbytes()] {
                                   zero_without_touching(static_cast<char*>(at), size);
                                 }));
  }

  static at::PhiloxCudaState philox_of(const Stack& arguments) {
    c10::DeviceIndex device = -1;
    for (const Tensor& t : tensors_in(arguments))
      if (t.defined() && t.is_cuda()) device = t.get_device();
    at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator(device);
    for (const IValue& value : arguments)
      if (value.isGenerator() && value.toGenerator().device().is_cuda())
        generator = value.toGenerator();
    return generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(0);
  }

  void compute(Stack stack, const Stack& results,
               const std::optional<at::PhiloxCudaState>& philox) {
    at::ThreadLocalStateGuard guard(*plain);
    try {
      std::optional<Seeded> seeded;
      if (philox) seeded.emplace(*philox);
      cpu.callBoxed(&stack);
      auto values = tensors_in(stack), places = tensors_in(results);
      for (size_t i = 0; i < places.size(); ++i)
        if (places[i].defined() && places[i].numel() && values[i].defined() && values[i].numel())
          places[i].copy_(values[i].reshape(places[i].sizes()));
    } catch (const std::exception& error) {
      std::string text = error.what();
      throw std::runtime_error(toString(cpu.operator_name()) + ": " +
                               text.substr(0, text.find("\nException raised")));
    }
  }

  // For kernels whose host code reads what they compute, such as the size of nonzero's result.
  void run_on_host(Stack arguments, Stack* stack) {
    at::ThreadLocalStateGuard guard(*plain);
    auto device = arguments[0].toTensor().device();
    for (const Tensor& t : tensors_in(arguments))
      TORCH_CHECK(!t.defined() || t.device() == device,
                  "Expected all tensors to be on the same device");
    c10::cuda::getCurrentCUDAStream(device.index()).synchronize();
    stack->resize(stack->size() - arguments.size());
    for (IValue& value : arguments)
      value = mapped(value, [](const Tensor& t) { return alias(*t.unsafeGetTensorImpl()); });
    cpu.callBoxed(&arguments);
    for (IValue& value : arguments)
      stack->push_back(mapped(value, [&](const Tensor& t) { return t.to(device, true); }));
  }
};

struct Gil {
  PyGILState_STATE state = PyGILState_Ensure();
  ~Gil() { PyGILState_Release(state); }
};

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" {

void virtual_gpu_start() {
  c10::AutoGradMode no_grad(false);
  c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  plain = new at::ThreadLocalState;
  without_gil = [](const Work& wait) {
    PyThreadState* state = Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    wait();
    if (state) PyEval_RestoreThread(state);
  };
}

void virtual_gpu_intercept(const char* name, const char* overload, const char* on_cpu, Kind kind) {
  auto& dispatcher = c10::Dispatcher::singleton();
  auto op = dispatcher.findOp({name, overload});
  if (!op || !op->hasSchema()) return;
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  auto kernel =
      std::make_unique<Operator>(*op, dispatcher.findSchemaOrThrow(on_cpu, overload), kind);
  new auto(dispatcher.registerImpl(op->operator_name(), c10::DispatchKey::CUDA,
                                   c10::KernelFunction::makeFromBoxedKernel(
                                       c10::BoxedKernel::makeFromFunctor(std::move(kernel))),
                                   std::nullopt, nullptr, "virtual GPU"));
}

PyObject* virtual_gpu_alias(const c10::TensorImpl* t) { return THPVariable_Wrap(alias(*t)); }

// Puts a Python function on a stream, as a kernel.
int virtual_gpu_launch(cudaStream_t stream, PyObject* function) {
  std::shared_ptr<PyObject> held(Py_NewRef(function), [](PyObject* f) {
    if (!Py_IsInitialized()) return;
    Gil gil;
    Py_DecRef(f);
  });
  Counting counted(true);
  if (auto error = cudaLaunchKernel(function, {}, {}, nullptr, 0, stream))
    return cudaGetLastError(), error;
  return enqueue(stream, [held] {
    Gil gil;
    at::ThreadLocalStateGuard guard(*plain);
    PyObject *type, *value, *traceback;  // a destructor may wait for the device while one is raised
    PyErr_Fetch(&type, &value, &traceback);
    PyObject* result = PyObject_CallNoArgs(held.get());
    if (result) Py_DecRef(result);
    else PyErr_Print();
    PyErr_Restore(type, value, traceback);
    if (!result) throw std::runtime_error("see the traceback on stderr");
  });
}

}  // extern "C"
