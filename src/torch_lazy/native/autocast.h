// The casts of `device/autocast.py`, which says which op has which rule.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/DynamicTypes.h>

#include "objects.h"

namespace at::autocast {
TORCH_API bool is_autocast_cache_enabled();
}

namespace torch_lazy {

enum class Precision { kLow, kWidest, kFloat32 };

inline bool is_eligible(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_lazy() && tensor.is_floating_point() &&
         tensor.scalar_type() != c10::kDouble;
}

inline bool are_all(c10::ArrayRef<c10::IValue> values, c10::ScalarType dtype) {
  return std::all_of(values.begin(), values.end(), [&](const c10::IValue& each) {
    if (each.isList()) return are_all(each.toListRef(), dtype);
    return !each.isTensor() || !is_eligible(each.toTensor()) ||
           each.toTensor().scalar_type() == dtype;
  });
}

inline Ref autocast_state(PyObject* name) { return attribute(py->autocast_state, name); }

inline at::Tensor cast_weight(const at::Tensor& weight, c10::ScalarType dtype) {
  Gil gil;
  static PyObject* casts_name = name("casts");
  Ref casts = autocast_state(casts_name), wrapped(THPVariable_Wrap(weight));
  Ref key(Py_BuildValue("(NOOO)", PyLong_FromVoidPtr(wrapped), torch::getTHPDtype(dtype),
                        c10::GradMode::is_enabled() ? Py_True : Py_False,
                        c10::InferenceMode::is_enabled() ? Py_True : Py_False));
  if (PyObject* known = PyDict_GetItem(casts, key)) return unwrap<at::Tensor>(items(known)[1]);
  at::Tensor made = weight.to(dtype);
  checked(PyDict_SetItem(
      casts, key,
      Ref(Py_BuildValue("(ON)", static_cast<PyObject*>(wrapped), THPVariable_Wrap(made)))));
  return made;
}

inline c10::IValue cast(const c10::IValue& value, c10::ScalarType dtype) {
  if (are_all(value, dtype)) return value;
  if (value.isList()) {
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& each : value.toListRef()) list.push_back(cast(each, dtype));
    return list;
  }
  const at::Tensor& tensor = value.toTensor();
  bool is_weight = tensor.requires_grad() && tensor.is_leaf() && !tensor.is_view();
  bool is_kept =
      is_weight && tensor.scalar_type() == c10::kFloat && at::autocast::is_autocast_cache_enabled();
  return is_kept ? cast_weight(tensor, dtype) : tensor.to(dtype);
}

template <Precision precision>
void casting_kernel(c10::OperatorKernel*, const c10::OperatorHandle& op, c10::DispatchKeySet,
                    c10::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastIPU);
  size_t first = stack->size() - op.schema().arguments().size();
  c10::ScalarType dtype = c10::kFloat;
  if (precision != Precision::kFloat32) {
    Gil gil;
    static PyObject* dtype_name = name("dtype");
    auto low = unwrap<c10::ScalarType>(autocast_state(dtype_name));
    if (precision == Precision::kLow ||
        are_all(c10::ArrayRef<c10::IValue>(*stack).slice(first), low))
      dtype = low;
  }
  for (size_t i = first; i < stack->size(); i++) (*stack)[i] = cast((*stack)[i], dtype);
  op.callBoxed(stack);
}

}  // namespace torch_lazy
