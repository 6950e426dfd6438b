// An Inductor executable's calls of its kernels and of PyTorch's, from the steps of `steps.py`.
// A view is only an offset and a geometry, until an op or Python needs a tensor.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>

#include <array>
#include <functional>

#include "objects.h"
#include "operators.h"

namespace torch_lazy {

// Positions in a call's table of integers.
struct Geometry {
  Sizes shape, stride;
};

struct Register {
  at::Tensor base;
  caffe2::TypeMeta dtype;
  int64_t offset = 0;                  // From the start of the storage.
  const Geometry* geometry = nullptr;  // Null for the base itself.
  std::vector<at::Tensor> items;       // In place of a base, an op's several results.

  Register() = default;
  explicit Register(at::Tensor tensor) : base(std::move(tensor)) {
    if (base.defined()) dtype = base.dtype(), offset = base.storage_offset();
  }

  char* data() const {
    return static_cast<char*>(base.storage().mutable_data()) + offset * dtype.itemsize();
  }
};

// The state of one call.
struct Frame {
  c10::ArrayRef<PyObject*> inputs;
  std::vector<int64_t> integers;
  std::vector<Register> registers;
  c10::Stack stack;

  Sizes look_up(const Sizes& positions) const {
    Sizes sizes;
    for (int64_t each : positions) sizes.push_back(integers[each]);
    return sizes;
  }
  Sizes shape(const Register& x) const {
    return x.geometry ? look_up(x.geometry->shape) : Sizes(x.base.sizes());
  }
  Sizes stride(const Register& x) const {
    return x.geometry ? look_up(x.geometry->stride) : Sizes(x.base.strides());
  }

  at::Tensor tensor(int64_t position) const {
    const Register& x = registers[position];
    return x.geometry
               ? view_of(x.base.storage(), x.base.key_set(), x.dtype, shape(x), stride(x), x.offset)
               : x.base;
  }

  // A register's tensor or, for a negative word, an integer.
  Ref to_python(int64_t word) const {
    return word < 0 ? integer(integers[~word]) : Ref(THPVariable_Wrap(tensor(word)));
  }

  Ref to_python(const Sizes& words) const {
    Ref tuple(PyTuple_New(words.size()));
    for (size_t i = 0; i < words.size(); i++)
      PyTuple_SET_ITEM(static_cast<PyObject*>(tuple), i, to_python(words[i]).release());
    return tuple;
  }
};

using Step = std::function<Register(Frame&)>;
using Details = c10::ArrayRef<PyObject*>;

inline Register from_python(PyObject* value) {
  auto to_tensor = [](PyObject* each) {
    return is_tensor(each) ? unwrap<at::Tensor>(each) : at::Tensor();
  };
  Register result(to_tensor(value));
  if (PyTuple_Check(value) || PyList_Check(value)) {
    for (PyObject* each : items(value)) result.items.push_back(to_tensor(each));
  }
  return result;
}

inline Step view_step(Details details) {
  return
      [base = to_int(details[0]), geometry = Geometry{to_sizes(details[1]), to_sizes(details[2])},
       offset = to_int(details[3])](Frame& frame) {
        Register view = frame.registers[base];
        view.geometry = &geometry;
        view.offset += frame.integers[offset];
        return view;
      };
}

inline Step empty_step(Details details, PyObject* allocate, int64_t least_kept) {
  Geometry geometry{to_sizes(details[0]), to_sizes(details[1])};
  return [=, dtype = details[2]](Frame& frame) {
    Sizes shape = frame.look_up(geometry.shape);
    auto type = unwrap<c10::ScalarType>(dtype);
    if (c10::multiply_integers(shape) * static_cast<int64_t>(c10::elementSize(type)) < least_kept) {
      return Register(at::detail::empty_strided_cpu(shape, frame.look_up(geometry.stride), type));
    }
    auto tuple = [&](Sizes positions) {
      for (int64_t& each : positions) each = ~each;
      return frame.to_python(positions);
    };
    return from_python(call(allocate, tuple(geometry.shape), tuple(geometry.stride), dtype));
  };
}

inline Step check_step(Details details) {
  return [position = to_int(details[0]),
          wanted = Geometry{to_sizes(details[1]), to_sizes(details[2])}](Frame& frame) {
    const Register& x = frame.registers[position];
    Sizes shape = frame.look_up(wanted.shape), stride = frame.look_up(wanted.stride),
          actual = frame.stride(x);
    bool fits = frame.shape(x) == shape;
    for (size_t i = 0; fits && i < shape.size(); i++) fits = shape[i] < 2 || actual[i] == stride[i];
    TORCH_CHECK(fits || (c10::multiply_integers(shape) == 0 && frame.tensor(position).numel() == 0),
                "expected size ", c10::IntArrayRef(shape), " and stride ", c10::IntArrayRef(stride),
                ", but found ", c10::IntArrayRef(frame.shape(x)), " and ",
                c10::IntArrayRef(actual));
    return Register();
  };
}

// `address` is of a `Kernel` of `linking.py`, which starts with its function.
inline Step kernel_step(PyObject* address, Sizes words) {
  auto function = *static_cast<void (**)(const int64_t*)>(checked(PyLong_AsVoidPtr(address)));
  return [=](Frame& frame) {
    c10::SmallVector<int64_t, 32> arguments;
    for (int64_t each : words) {
      arguments.push_back(each < 0 ? frame.integers[~each]
                                   : reinterpret_cast<int64_t>(frame.registers[each].data()));
    }
    NoGil no_gil;
    function(arguments.data());
    return Register();
  };
}

inline Step op_step(Details details) {
  c10::OperatorHandle op = op_named(details[0]);
  c10::Stack arguments;
  for (const c10::Argument& each : op.schema().arguments()) {
    PyObject* given = PyDict_GetItem(details[1], integer(arguments.size()));
    arguments.push_back(given ? to_argument(given, each)
                              : each.default_value().value_or(c10::IValue()));
  }
  return [=, positions = to_sizes(details[2]), operands = to_sizes(details[3])](Frame& frame) {
    frame.stack = arguments;
    for (size_t i = 0; i < operands.size(); i++)
      frame.stack[positions[i]] = frame.tensor(operands[i]);
    call_without_gil(op, frame.stack);
    Register result(frame.stack.size() == 1 ? frame.stack[0].toTensor() : at::Tensor());
    for (size_t i = 0; frame.stack.size() > 1 && i < frame.stack.size(); i++)
      result.items.push_back(frame.stack[i].toTensor());
    frame.stack.clear();
    return result;
  };
}

// One of our own kernels, as `kernels/library.py` calls them.
inline Step own_step(PyObject* address, Sizes registers, PyObject* given_numbers) {
  constexpr size_t kOperands = 5, kRank = 4;
  struct Operand {
    char* data;
    int64_t size[kRank], step[kRank];
    c10::ScalarType type;
  };
  using Kernel = bool(int64_t, const Operand*, const double*);
  auto* kernel = reinterpret_cast<Kernel*>(checked(PyLong_AsVoidPtr(address)));
  std::vector<double> numbers;
  for (PyObject* each : items(given_numbers)) numbers.push_back(PyFloat_AsDouble(each));
  return [=](Frame& frame) {
    std::array<Operand, kOperands> operands{};
    for (size_t i = 0; i < registers.size(); i++) {
      const Register& x = frame.registers[registers[i]];
      if (!x.base.defined()) continue;
      Operand& operand = operands.at(i) = {x.data(), {1, 1, 1, 1}, {}, x.dtype.toScalarType()};
      Sizes shape = frame.shape(x), stride = frame.stride(x);
      for (size_t d = 0, at = kRank - shape.size(); at < kRank; d++, at++)
        operand.size[at] = shape[d], operand.step[at] = shape[d] > 1 ? stride[d] : 0;
    }
    NoGil no_gil;
    if (!kernel(at::get_num_threads(), operands.data(), numbers.data())) throw std::bad_alloc();
    return Register();
  };
}

class Wrapper {
 public:
  // `given` is from `executable.py`.
  explicit Wrapper(PyObject* given)
      : given_(Ref::to(given)),
        registers_(to_int(named("registers"))),
        outputs_(to_sizes(named("outputs"))) {
    for (PyObject* each : items(named("steps"))) {
      Details parts = items(each);
      steps_.emplace_back(to_int(parts[1]),
                          step(checked(PyUnicode_AsUTF8(parts[0])), parts.slice(2)));
    }
  }

  Ref run(PyObject* inputs, PyObject* integers) {
    Sizes table = to_sizes(integers);
    if (PyErr_Occurred()) throw_python_error();
    Frame frame{items(inputs), {table.begin(), table.end()}, std::vector<Register>(registers_), {}};
    HeldWarnings warnings;
    for (const auto& [target, step] : steps_) frame.registers[target] = step(frame);
    warnings.issue();
    return frame.to_python(outputs_);
  }

 private:
  PyObject* named(const char* text) const { return checked(PyDict_GetItemString(given_, text)); }

  Step step(const std::string& kind, Details details) const {
    if (kind == "view") return view_step(details);
    if (kind == "empty") return empty_step(details, named("allocate"), to_int(named("least_kept")));
    if (kind == "check") return check_step(details);
    if (kind == "op") return op_step(details);
    if (kind == "own")
      return own_step(call(named("address_of"), details[0]), to_sizes(details[1]), details[2]);
    if (kind == "kernel")
      return kernel_step(checked(PyDict_GetItem(named("kernels"), details[0])),
                         to_sizes(details[1]));
    if (kind == "free") return [](Frame&) { return Register(); };
    int64_t first = to_int(details[0]);
    if (kind == "input") return [=](Frame& frame) { return from_python(frame.inputs.at(first)); };
    if (kind == "copy") return [=](Frame& frame) { return frame.registers[first]; };
    if (kind == "retype") {
      return [=, dtype = unwrap<c10::ScalarType>(details[1])](Frame& frame) {
        Register arena = frame.registers[first];
        arena.dtype = c10::scalarTypeToTypeMeta(dtype);
        return arena;
      };
    }
    if (kind == "lambda") {
      return
          [function = items(named("lambdas"))[first], words = to_sizes(details[1])](Frame& frame) {
            return from_python(Ref(PyObject_Call(function, frame.to_python(words), nullptr)));
          };
    }
    int64_t second = to_int(details[1]);
    if (kind == "item")
      return [=](Frame& frame) { return Register(frame.registers[first].items.at(second)); };
    TORCH_CHECK(kind == "check alignment", "there is no step of the kind ", kind);
    return [=](Frame& frame) {
      const Register& x = frame.registers[first];
      TORCH_CHECK(x.offset * x.dtype.itemsize() % second == 0, "expected a tensor aligned to ",
                  second, " bytes");
      return Register();
    };
  }

  Ref given_;  // It keeps alive all that the steps borrow.
  size_t registers_;
  Sizes outputs_;
  std::vector<std::pair<int64_t, Step>> steps_;
};

}  // namespace torch_lazy
