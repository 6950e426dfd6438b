// Using Python's objects from C++. Everything here but `Gil` needs the GIL.
#pragma once

#include <ATen/core/ivalue.h>
#include <Python.h>
#include <pybind11/pytypes.h>
#include <structmember.h>
#include <torch/csrc/Export.h>

#include <utility>

// Their headers would double the time of the build.
TORCH_PYTHON_API PyObject* THPVariable_Wrap(const at::TensorBase&);
TORCH_PYTHON_API PyObject* THPStorage_Wrap(c10::Storage);
TORCH_PYTHON_API extern PyObject* THPVariableClass;
namespace torch {
TORCH_PYTHON_API void translate_exception_to_python(const std::exception_ptr&);
}

namespace torch_lazy {

[[noreturn]] inline void throw_python_error() { throw pybind11::error_already_set(); }

template <class T>
T* checked(T* result) {
  if (!result) throw_python_error();
  return result;
}

inline int checked(int status) {
  if (status < 0) throw_python_error();
  return status;
}

class Gil {
 public:
  Gil() : state_(PyGILState_Ensure()) {}
  Gil(const Gil&) = delete;
  ~Gil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

class NoGil {
 public:
  NoGil() : state_(PyEval_SaveThread()) {}
  NoGil(const NoGil&) = delete;
  ~NoGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_;
};

// Within this, allocating runs no finalizer.
class NoCollection {
 public:
  NoCollection() : was_enabled_(PyGC_Disable()) {}
  NoCollection(const NoCollection&) = delete;
  ~NoCollection() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  bool was_enabled_;
};

// An owned reference.
class Ref {
 public:
  Ref() = default;
  explicit Ref(PyObject* result) : object_(checked(result)) {}
  Ref(const Ref& other) : object_(Py_XNewRef(other.object_)) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept { return std::swap(object_, other.object_), *this; }
  ~Ref() { Py_XDECREF(object_); }

  static Ref to(PyObject* borrowed) { return Ref(Py_XNewRef(borrowed)); }
  operator PyObject*() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_ = nullptr;
};

inline Ref integer(int64_t value) { return Ref(PyLong_FromLongLong(value)); }
inline int64_t to_int(PyObject* value) { return PyLong_AsLongLong(value); }
inline PyObject* name(const char* text) { return checked(PyUnicode_InternFromString(text)); }
inline Ref attribute(PyObject* object, PyObject* name) {
  return Ref(PyObject_GetAttr(object, name));
}
inline Ref attribute(PyObject* object, const char* text) {
  return attribute(object, Ref(name(text)));
}
inline void append(PyObject* list, PyObject* item) { checked(PyList_Append(list, item)); }

// Of a list or a tuple, for as long as no Python code runs.
inline c10::ArrayRef<PyObject*> items(PyObject* sequence) {
  return {PySequence_Fast_ITEMS(sequence), static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence))};
}

template <class... Arguments>
Ref call(PyObject* function, const Arguments&... arguments) {
  PyObject* given[] = {nullptr, static_cast<PyObject*>(arguments)...};
  size_t count = sizeof...(arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET;
  return Ref(PyObject_Vectorcall(function, given + 1, count, nullptr));
}

// One of the `__slots__` of a class, read and written at its offset.
class Field {
 public:
  Field(PyObject* type, const char* text) {
    Ref member = attribute(type, text);
    TORCH_CHECK(Py_IS_TYPE(static_cast<PyObject*>(member), &PyMemberDescr_Type), text,
                " is no slot");
    offset_ =
        reinterpret_cast<PyMemberDescrObject*>(static_cast<PyObject*>(member))->d_member->offset;
  }

  PyObject* operator()(PyObject* object) const { return place(object); }
  void set(PyObject* object, Ref value) const {
    Py_XDECREF(std::exchange(place(object), value.release()));
  }

 private:
  PyObject*& place(PyObject* object) const {
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset_);
  }

  Py_ssize_t offset_;
};

template <class Payload>
struct Boxed {
  PyObject_HEAD Payload payload;
};

// PyTorch's tensors, storages and dtypes all start with their C++ value.
template <class Payload>
const Payload& unwrap(PyObject* object) {
  return reinterpret_cast<Boxed<Payload>*>(object)->payload;
}

template <class T>
Ref to_capsule(T* owned) {
  return Ref(PyCapsule_New(owned, nullptr, [](PyObject* each) {
    delete static_cast<T*>(PyCapsule_GetPointer(each, nullptr));
  }));
}

template <class T>
T* from_capsule(PyObject* capsule) {
  return static_cast<T*>(checked(PyCapsule_GetPointer(capsule, nullptr)));
}

inline bool is_tensor(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

}  // namespace torch_lazy

// PyTorch passes a Python error on in this class. The rest of pybind11, which defines these three,
// takes 10 s to compile.
inline void pybind11::error_already_set::m_fetched_error_deleter(
    detail::error_fetch_and_normalize* error) {
  torch_lazy::Gil gil;
  error_scope unchanged;
  delete error;
}

inline const char* pybind11::error_already_set::what() const noexcept {
  torch_lazy::Gil gil;
  error_scope unchanged;
  return m_fetched_error->error_string().c_str();
}

template <class Text>
Text pybind11::handle::cast() const {
  return pybind11::str(*this);
}
