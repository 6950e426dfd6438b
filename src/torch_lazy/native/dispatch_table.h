// Putting native kernels in the place of Python's, while other threads may be calling those.
//
// Registering would replace an entry's function and its functor, and a caller could read one of
// each. Here the functor stays, and either function works with it. This needs private members.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace torch_lazy {

struct Functions {
  c10::BoxedKernel::InternalBoxedKernelFunction* boxed = nullptr;
  void* unboxed = nullptr;
  void* symbolic = nullptr;
};

inline Functions functions_of(const c10::KernelFunction& kernel) {
  return {kernel.boxed_kernel_func_.boxed_kernel_func_, kernel.unboxed_kernel_func_,
          kernel.sym_unboxed_kernel_func_};
}

inline const c10::KernelFunction& kernel_of(const c10::OperatorHandle& op, c10::DispatchKey key) {
  return op.operatorDef_->op.dispatchTable_[c10::getDispatchTableIndexForDispatchKey(key)];
}

// The table's entry is a copy of the registered kernel, and may be copied from it again.
inline void set_functions(const c10::OperatorHandle& op, c10::DispatchKey key,
                          Functions functions) {
  const c10::impl::AnnotatedKernel* registered = op.operatorDef_->op.getKernelForDispatchKey(key);
  TORCH_CHECK(registered, op.operator_name(), " has no kernel for ", key);
  for (const c10::KernelFunction* each : {&registered->kernel, &kernel_of(op, key)}) {
    auto& kernel = const_cast<c10::KernelFunction&>(*each);
    kernel.boxed_kernel_func_.boxed_kernel_func_ = functions.boxed;
    kernel.unboxed_kernel_func_ = functions.unboxed;
    kernel.sym_unboxed_kernel_func_ = functions.symbolic;
  }
}

}  // namespace torch_lazy
