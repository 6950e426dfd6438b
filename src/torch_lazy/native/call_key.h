// All of a call that decides its signature, and the operands that the key leaves out.
#pragma once

#include <ATen/core/ivalue.h>

#include <cstring>

#include "objects.h"

namespace torch_lazy {

using Arguments = c10::ArrayRef<c10::IValue>;

class CallKey {
 public:
  struct Operand {
    c10::StorageImpl* storage;  // Null unless it is a lazy tensor.
    Ref number;                 // A tensor's offset, a scalar's value, or None.
  };

  // `positions` has a bit for each argument that is an operand, or a list of them.
  CallKey(const void* op, uint64_t positions, Arguments arguments)
      : flags(Ref::to(PyDict_GetItem(py->flags, py->current_name))) {
    add(reinterpret_cast<intptr_t>(op));
    add(reinterpret_cast<intptr_t>(static_cast<PyObject*>(flags)));
    add(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
    for (const c10::IValue& each : arguments) {
      is_valid = is_valid && (positions & 1 ? add_operand(each) : add_constant(each));
      positions >>= 1;
    }
  }

  Ref flags;
  bool is_valid = true;  // If not, only Python can tell what the call means.
  uint64_t hash = 0;
  c10::SmallVector<int64_t, 64> words;
  c10::SmallVector<Operand, 8> operands;

 private:
  enum Tag : int64_t { kNone, kBool, kInt, kDouble, kComplex, kDevice, kString, kList, kTensor };

  void add(int64_t word) {
    words.push_back(word);
    hash = ((hash << 5 | hash >> 59) ^ word) * 0x517cc1b727220a95;
  }

  bool add(Tag tag, int64_t word) { return add(tag), add(word), true; }

  bool add_number(Tag tag, PyObject* number) {
    operands.push_back({nullptr, Ref(number)});
    return add(tag), true;
  }

  bool add_scalar(const c10::Scalar& value) {
    if (value.isSymbolic() || value.type() == c10::kUInt64) return false;
    if (value.isBoolean()) return add_number(kBool, PyBool_FromLong(value.toBool()));
    if (value.isFloatingPoint()) return add_number(kDouble, PyFloat_FromDouble(value.toDouble()));
    return !value.isComplex() && add_number(kInt, PyLong_FromLongLong(value.toLong()));
  }

  // The dispatcher's form of a Python number in a tensor's place.
  bool add_wrapped_number(const c10::TensorImpl& tensor) {
    if (!tensor.is_cpu()) return false;
    if (tensor.dtype() == c10::kDouble)
      return add_scalar(*static_cast<const double*>(tensor.data()));
    if (tensor.dtype() == c10::kLong)
      return add_scalar(*static_cast<const int64_t*>(tensor.data()));
    return tensor.dtype() == c10::kBool && add_scalar(*static_cast<const bool*>(tensor.data()));
  }

  bool add_tensor(const c10::TensorImpl& tensor) {
    if (tensor.is_wrapped_number()) return add_wrapped_number(tensor);
    if (!tensor.is_lazy() || !tensor.has_storage() || tensor.is_python_dispatch()) return false;
    int64_t bits = tensor.is_conj() | tensor.is_neg() << 1 | tensor.device().index() << 2;
    add(kTensor,
        static_cast<int64_t>(tensor.dtype().toScalarType()) | bits << 8 | tensor.dim() << 32);
    for (int64_t each : tensor.sizes()) add(each);
    for (int64_t each : tensor.strides()) add(each);
    operands.push_back(
        {tensor.unsafe_storage().unsafeGetStorageImpl(), integer(tensor.storage_offset())});
    return true;
  }

  bool add_operand(const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined())
      return add_tensor(*value.unsafeToTensorImpl());
    if (value.isTensor() || value.isNone()) return add_number(kNone, Py_NewRef(Py_None));
    if (!value.isList()) return value.isScalar() && add_scalar(value.toScalar());
    add(kList, value.toListRef().size());
    for (const c10::IValue& each : value.toListRef()) {
      if (!add_operand(each)) return false;
    }
    return true;
  }

  bool add_constant(const c10::IValue& value) {
    if (value.isInt()) return add(kInt, value.toInt());
    if (value.isNone()) return add(kNone, 0);
    if (value.isBool()) return add(kBool, value.toBool());
    if (value.isDouble()) return add(kDouble, c10::bit_cast<int64_t>(value.toDouble()));
    if (value.isDevice()) return add(kDevice, std::hash<c10::Device>()(value.toDevice()));
    if (value.isString()) {
      add(kString, value.toStringRef().size());
      for (char each : value.toStringRef()) add(each);
      return true;
    }
    if (!value.isList()) return false;
    add(kList, value.toListRef().size());
    for (const c10::IValue& each : value.toListRef()) {
      if (!add_constant(each)) return false;
    }
    return true;
  }
};

}  // namespace torch_lazy
