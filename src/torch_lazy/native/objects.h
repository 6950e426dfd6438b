// The Python objects that the native path works on. It keeps no tape of its own.
#pragma once

#include <c10/core/TensorImpl.h>

#include "python.h"

namespace torch_lazy {

struct Objects {
  explicit Objects(PyObject* given) : given(Ref::to(given)) {}

  Ref given;
  Ref named(const char* text) const { return Ref::to(PyDict_GetItemString(given, text)); }

  Ref states = named("states"), flags = named("flags");
  Ref lock = named("lock"), acquire = attribute(lock, "acquire"),
      release = attribute(lock, "release");
  Ref operand_positions = named("operand_positions"), autocast_state = named("autocast_state");

  struct TapeFields {
    Ref type;
    Field branch{type, "_branch"}, buffers{type, "_buffers"}, code{type, "_code"};
    Field device{type, "device"}, inputs{type, "inputs"}, is_open{type, "_is_open"};
    Field limit{type, "limit"}, numbers{type, "numbers"}, root{type, "root"}, slots{type, "_slots"};
    Ref follow = attribute(type, "_follow");
  } tape{named("Tape")};

  struct BufferFields {
    Ref type;
    Field data{type, "data"}, layout{type, "layout"}, slot{type, "slot"};
    PyObject* attributes = reinterpret_cast<PyTypeObject*>(static_cast<PyObject*>(type))->tp_dict;
  } buffer{named("Buffer")};

  struct LayoutFields {
    Ref type;
    Field conj{type, "conj"}, dtype{type, "dtype"}, nbytes{type, "nbytes"}, neg{type, "neg"};
    Field shape{type, "shape"}, stride{type, "stride"};
  } layout{named("Layout")};

  struct SignatureFields {
    Ref type;
    Field can_fail{type, "can_fail"}, counter{type, "counter"}, limits{type, "limits"};
    Field native_call{type, "native_call"}, operands{type, "operands"}, ordinal{type, "ordinal"};
    Field returns{type, "returns"}, written{type, "written"};
  } signature{named("Signature")};

  struct InstructionFields {
    Ref type;
    Field first_number{type, "first_number"}, last_uses{type, "last_uses"};
    Field results{type, "results"}, signature{type, "signature"}, slots{type, "slots"};
  } instruction{named("Instruction")};

  Field latest{named("Branch"), "latest"}, branch_signature{named("Branch"), "signature"};
  Field others{named("Branch"), "others"};
  Field count{named("Counter"), "value"};

  PyObject* current_name = name("current");
  PyObject* lazy_buffer_name = name("lazy_buffer");
  PyObject* tape_name = name("tape");
  PyObject* watcher_name = name("watcher");
};

// Set once. Like all that holds Python's objects it is never freed, since Python ends first.
inline const Objects* py = nullptr;

using Sizes = c10::SmallVector<int64_t, 5>;

inline Sizes to_sizes(PyObject* sequence) {
  Sizes sizes;
  for (PyObject* each : items(sequence)) sizes.push_back(to_int(each));
  return sizes;
}

inline at::Tensor view_of(c10::Storage storage, c10::DispatchKeySet keys, caffe2::TypeMeta dtype,
                          c10::IntArrayRef shape, c10::IntArrayRef stride, int64_t offset) {
  auto impl = c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys, dtype);
  impl->set_sizes_and_strides(shape, stride, offset);
  return at::Tensor(std::move(impl));
}

// A copy of a `Layout`.
struct Layout {
  explicit Layout(PyObject* object)
      : object(object),
        dtype(c10::scalarTypeToTypeMeta(unwrap<c10::ScalarType>(py->layout.dtype(object)))),
        shape(to_sizes(py->layout.shape(object))),
        stride(to_sizes(py->layout.stride(object))),
        nbytes(to_int(py->layout.nbytes(object))) {}

  static bool is(PyObject* object) {
    return reinterpret_cast<PyObject*>(Py_TYPE(object)) == py->layout.type;
  }

  at::Tensor view(c10::Storage storage, c10::DispatchKeySet keys, int64_t offset) const {
    return view_of(std::move(storage), keys, dtype, shape, stride, offset);
  }

  bool describes(const at::Tensor& tensor) const {
    return tensor.defined() && tensor.dtype() == dtype &&
           tensor.sizes() == c10::IntArrayRef(shape) &&
           tensor.strides() == c10::IntArrayRef(stride) && !tensor.storage_offset() &&
           !tensor.is_conj() && !tensor.is_neg();
  }

  PyObject* object;  // Its signature keeps it alive.
  caffe2::TypeMeta dtype;
  Sizes shape, stride;
  int64_t nbytes;
};

// For each value that the op returns: a new layout, an argument's position, or None.
inline c10::SmallVector<PyObject*, 4> returns_of(PyObject* signature, size_t count) {
  PyObject* returns = py->signature.returns(signature);
  if (count > 1) return {items(returns).begin(), items(returns).end()};
  return c10::SmallVector<PyObject*, 4>(count, returns);
}

class TapeLock {
 public:
  TapeLock() { call(py->acquire); }
  TapeLock(const TapeLock&) = delete;
  ~TapeLock() { Py_XDECREF(PyObject_CallNoArgs(py->release)); }

  // Then whoever keeps the GIL need not take it. Later Pythons lay an `RLock` out otherwise.
  static bool is_surely_free() {
    struct State {
      void* lock;
      unsigned long owner, count;
    };
    return PY_VERSION_HEX < 0x030D0000 && !unwrap<State>(py->lock).count;
  }
};

}  // namespace torch_lazy
