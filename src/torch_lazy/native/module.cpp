// What Python calls. The headers hold the rest, so that PyTorch's are compiled only once.
#include "autocast.h"
#include "dispatch_table.h"
#include "interpreter.h"
#include "random.h"
#include "recorder.h"
#include "wrapper.h"

namespace torch_lazy {
namespace {

using Given = c10::ArrayRef<PyObject*>;
using c10::DispatchKey;

Ref none() { return Ref::to(Py_None); }

Ref connect(Given given) {
  TORCH_CHECK(!py, "the native path is connected already");
  py = new Objects(given.at(0));
  return none();
}

// PyTorch's definition, unless an argument is "lazy" without an ordinal.
void stock_kernel(c10::OperatorKernel* functor, const c10::OperatorHandle& op,
                  c10::DispatchKeySet keys, c10::Stack* stack) {
  for (const c10::IValue& each : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (each.isDevice() && each.toDevice() == c10::kLazy)
      return python_kernel(functor, op, keys, stack);
  }
  kernel_of(op, DispatchKey::CPU).callBoxed(op, keys, stack);
}

Functions functions_for(const c10::OperatorHandle& op, const std::string& kind) {
  if (kind == "recording") return {recording_kernel};
  if (kind == "stock") return {stock_kernel};
  if (kind == "low precision") return {casting_kernel<Precision::kLow>};
  if (kind == "widest") return {casting_kernel<Precision::kWidest>};
  if (kind == "float32") return {casting_kernel<Precision::kFloat32>};
  TORCH_CHECK(kind == "view", "there is no native kernel of the kind ", kind);
  // PyTorch's own kernels have no state, so they ignore the functor that they are given.
  Functions of_cpu = functions_of(kernel_of(op, DispatchKey::CPU));
  return of_cpu.unboxed || of_cpu.symbolic ? of_cpu : Functions{python_kernel};
}

// Takes an op's name, a dispatch key's, the kind of twin, and whether to use that or Python's.
Ref set_kernel(Given given) {
  c10::OperatorHandle op = op_named(given.at(0));
  DispatchKey key = c10::parseDispatchKey(checked(PyUnicode_AsUTF8(given.at(1))));
  Functions twin = functions_for(op, checked(PyUnicode_AsUTF8(given.at(2))));
  Functions present = functions_of(kernel_of(op, key));
  if (!python_kernel) python_kernel = present.boxed;
  if (present.boxed == python_kernel || present.boxed == twin.boxed) {
    set_functions(op, key, given.at(3) == Py_True ? twin : Functions{python_kernel});
  }
  return none();
}

Ref forget(Given) { return forget_calls(), none(); }
Ref give_all(Given) { return give_buffers(), none(); }
Ref give_one(Given given) { return Ref(PyBool_FromLong(give_buffer_to(given.at(0)))); }
Ref run_plainly(Given given) {
  return interpret(given.at(0), given.at(1), given.at(2), to_int(given.at(3))), none();
}

Ref new_wrapper(Given given) { return to_capsule(new Wrapper(given.at(0))); }
Ref run_wrapper(Given given) {
  return from_capsule<Wrapper>(given.at(0))->run(given.at(1), given.at(2));
}

// Whether each result is a tensor with exactly its layout. None stands for any.
Ref have_layouts(Given given) {
  auto results = items(given.at(0)), layouts = items(given.at(1));
  for (size_t i = 0; i < layouts.size(); i++) {
    bool fits =
        is_tensor(results.at(i)) &&
        (layouts[i] == Py_None || Layout(layouts[i]).describes(unwrap<at::Tensor>(results[i])));
    if (!fits) return Ref::to(Py_False);
  }
  return Ref::to(Py_True);
}

template <class Element, class Convert>
bool fill(const at::TensorBase& vector, Given numbers, PyTypeObject& type, Convert convert) {
  auto* data = static_cast<Element*>(vector.mutable_data_ptr());
  for (PyObject* each : numbers) {
    if (!Py_IS_TYPE(each, &type)) return false;
    *data++ = static_cast<Element>(convert(each));
  }
  return PyErr_Occurred() ? (PyErr_Clear(), false) : true;
}

// `torch.tensor` of floats or of integers, on the CPU. None for other numbers or dtypes.
Ref vector_of(Given given) {
  Given numbers = items(given.at(0));
  auto dtype = unwrap<c10::ScalarType>(given.at(1));
  at::TensorBase vector = at::detail::empty_cpu(static_cast<int64_t>(numbers.size()), dtype);
  bool is_filled =
      (dtype == c10::kFloat && fill<float>(vector, numbers, PyFloat_Type, PyFloat_AsDouble)) ||
      (dtype == c10::kDouble && fill<double>(vector, numbers, PyFloat_Type, PyFloat_AsDouble)) ||
      (dtype == c10::kLong && fill<int64_t>(vector, numbers, PyLong_Type, to_int));
  return is_filled ? Ref(THPVariable_Wrap(vector)) : none();
}

// Takes a dense tensor of booleans on the CPU, and a probability.
Ref fill_below(Given given) {
  const auto& flags = unwrap<at::Tensor>(given.at(0));
  double p = PyFloat_AsDouble(given.at(1));
  {
    NoGil no_gil;
    draw_below(p, static_cast<bool*>(flags.mutable_data_ptr()), flags.numel());
  }
  return Ref::to(given[0]);
}

template <Ref (*function)(Given)>
PyMethodDef method(const char* name) {
  auto wrapper = +[](PyObject*, PyObject* const* given, Py_ssize_t count) -> PyObject* {
    try {
      return function(Given(given, count)).release();
    } catch (const std::exception&) {
      torch::translate_exception_to_python(std::current_exception());
      return nullptr;
    }
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(wrapper)), METH_FASTCALL,
          nullptr};
}

PyMethodDef methods[] = {
    method<connect>("connect"),           method<set_kernel>("set_kernel"),
    method<forget>("forget_calls"),       method<give_all>("give_buffers"),
    method<give_one>("give_buffer_to"),   method<run_plainly>("run_plainly"),
    method<new_wrapper>("new_wrapper"),   method<run_wrapper>("run_wrapper"),
    method<have_layouts>("have_layouts"), method<vector_of>("vector_of"),
    method<fill_below>("fill_below"),     {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                          "torch_lazy_native",
                          nullptr,
                          -1,
                          methods,
                          nullptr,
                          nullptr,
                          nullptr,
                          nullptr};

}  // namespace
}  // namespace torch_lazy

PyMODINIT_FUNC PyInit_torch_lazy_native() { return PyModule_Create(&torch_lazy::definition); }
