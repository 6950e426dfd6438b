// Calling PyTorch's operators through the boxed dispatcher, on behalf of Python.
#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "python.h"

namespace torch::jit {
TORCH_PYTHON_API IValue toIValue(pybind11::handle, const c10::TypePtr&, std::optional<int32_t>);
}

namespace torch_lazy {

inline c10::OperatorHandle op_named(PyObject* text) {
  std::string name = checked(PyUnicode_AsUTF8(text));
  size_t dot = name.find('.');
  std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.substr(0, dot).c_str(),
                                                        overload.c_str());
}

inline c10::IValue to_argument(PyObject* value, const c10::Argument& parameter) {
  return value == Py_None ? c10::IValue()
                          : torch::jit::toIValue(value, parameter.real_type(), parameter.N());
}

inline void call_without_gil(const c10::OperatorHandle& op, c10::Stack& stack) {
  NoGil no_gil;
  op.callBoxed(stack);
}

// Keeps this thread's warnings, for it to issue once it has the GIL again.
class HeldWarnings : c10::WarningHandler {
 public:
  void issue() {
    for (const c10::Warning& each : std::exchange(held_, {})) {
      bool is_deprecation = std::holds_alternative<c10::DeprecationWarning>(each.type());
      checked(PyErr_WarnEx(is_deprecation ? PyExc_DeprecationWarning : PyExc_UserWarning,
                           each.msg().c_str(), 1));
    }
  }

 private:
  void process(const c10::Warning& warning) override { held_.push_back(warning); }

  std::vector<c10::Warning> held_;
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace torch_lazy
