// The interpreter's loop, as `interpreter.run_plainly`. An unusual op goes back to Python.
#pragma once

#include "objects.h"
#include "operators.h"

namespace torch_lazy {

inline bool to_scalar(PyObject* number, c10::Scalar& scalar) {
  int overflows = 0;
  if (PyFloat_Check(number)) {
    scalar = PyFloat_AS_DOUBLE(number);
  } else if (PyBool_Check(number)) {
    scalar = number == Py_True;
  } else if (PyLong_Check(number)) {
    scalar = static_cast<int64_t>(PyLong_AsLongLongAndOverflow(number, &overflows));
  } else {
    return false;
  }
  return !overflows;
}

inline bool takes_tensors(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType ||
         (!type->containedTypes().empty() && takes_tensors(type->containedType(0)));
}

// A signature's call through the boxed dispatcher.
struct NativeCall {
  struct Gap {
    size_t position, first, end;  // An argument, and its operands.
    bool takes_tensors;
  };

  // `description` is from `interpreter.describe`.
  NativeCall(PyObject* signature, c10::ArrayRef<PyObject*> description)
      : op(op_named(description[0])), default_dtype(unwrap<c10::ScalarType>(description[1])) {
    const auto& parameters = op.schema().arguments();
    auto constants = items(description[2]);
    for (size_t i = 0; i < parameters.size(); i++) {
      arguments.push_back(to_argument(constants[i], parameters[i]));
    }
    for (PyObject* each : items(description[3])) {
      Sizes gap = to_sizes(each);
      gaps.push_back({size_t(gap[0]), size_t(gap[1]), size_t(gap[2]),
                      takes_tensors(parameters[gap[0]].type())});
    }
    for (PyObject* each : items(py->signature.operands(signature))) {
      operands.push_back(Layout::is(each) ? std::optional<Layout>(each) : std::nullopt);
    }
    for (PyObject* each : returns_of(signature, op.schema().returns().size())) {
      returns.push_back(Layout::is(each) ? std::optional<Layout>(each) : std::nullopt);
    }
  }

  c10::OperatorHandle op;
  c10::ScalarType default_dtype;
  c10::Stack arguments;
  std::vector<Gap> gaps;
  std::vector<std::optional<Layout>> operands, returns;
};

class Interpreter {
 public:
  Interpreter(PyObject* layouts, PyObject* values, PyObject* numbers)
      : layouts_(layouts), values_(values), numbers_(numbers) {}

  void run(PyObject* instruction) {
    const NativeCall* native = native_call(py->instruction.signature(instruction));
    if (!native || !push_arguments(*native, instruction)) {
      stack_.clear();
      call(run_instruction_, instruction, layouts_, values_, numbers_);
      return;
    }
    // Torch 2.11 drops the arguments before it reads a tuple of references to them.
    const c10::Stack held = native->returns.size() > 1 ? stack_ : c10::Stack();
    call_without_gil(native->op, stack_);
    warnings_.issue();
    static PyObject* start = name("start");
    int64_t slot = to_int(attribute(py->instruction.results(instruction), start));
    for (size_t i = 0; i < native->returns.size(); i++) {
      if (native->returns[i]) store(*native->returns[i], stack_[i].toTensor(), integer(slot++));
    }
    stack_.clear();
  }

  void free_dead(PyObject* instruction, PyObject* live) const {
    for (PyObject* slot : items(py->instruction.last_uses(instruction))) {
      if (!checked(PyDict_Contains(live, slot))) checked(PyDict_DelItem(values_, slot));
    }
  }

 private:
  const NativeCall* native_call(PyObject* signature) const {
    if (py->signature.native_call(signature) == Py_None) {
      Ref description = call(describe_, signature);
      py->signature.native_call.set(
          signature, description == Py_None
                         ? Ref::to(Py_False)
                         : to_capsule(new NativeCall(signature, items(description))));
    }
    PyObject* capsule = py->signature.native_call(signature);
    return capsule == Py_False ? nullptr : from_capsule<NativeCall>(capsule);
  }

  bool push_arguments(const NativeCall& native, PyObject* instruction) {
    if (native.default_dtype != c10::get_default_dtype_as_scalartype()) return false;
    auto slots = items(py->instruction.slots(instruction));
    auto numbers = items(numbers_).slice(to_int(py->instruction.first_number(instruction)));
    stack_ = native.arguments;
    for (const auto& gap : native.gaps) {
      const c10::TypePtr& type = native.op.schema().arguments()[gap.position].type();
      bool is_list = type->kind() == c10::TypeKind::ListType;
      c10::IValue& argument = stack_[gap.position];
      if (is_list) argument = c10::impl::GenericList(type->containedType(0));
      for (size_t i = gap.first; i < gap.end; i++) {
        c10::IValue value;
        if (native.operands[i] ? !tensor_in(slots[i], *native.operands[i], numbers[i], value)
                               : !number_for(numbers[i], gap.takes_tensors, value)) {
          return false;
        }
        if (is_list) {
          argument.toList().push_back(std::move(value));
        } else {
          bool is_undefined = value.isNone() && type->kind() == c10::TypeKind::TensorType;
          argument = is_undefined ? c10::IValue(at::Tensor()) : std::move(value);
        }
      }
    }
    return true;
  }

  bool tensor_in(PyObject* slot, const Layout& layout, PyObject* number, c10::IValue& value) const {
    PyObject* held = PyDict_GetItem(values_, slot);
    if (!held || !is_tensor(held)) return false;
    const auto& data = unwrap<at::Tensor>(held);
    if (layout.object == items(layouts_)[to_int(slot)]) return value = data, true;
    int64_t offset = to_int(number);
    if (offset * layout.dtype.itemsize() + layout.nbytes > data.storage().nbytes()) return false;
    return value = layout.view(data.storage(), data.key_set(), offset), true;
  }

  static bool number_for(PyObject* number, bool as_tensor, c10::IValue& value) {
    c10::Scalar scalar;
    if (number == Py_None) return true;
    if (!to_scalar(number, scalar)) return false;
    if (!as_tensor) return value = scalar, true;
    at::Tensor wrapped = at::detail::scalar_tensor_static(scalar, scalar.type(), at::kCPU);
    wrapped.unsafeGetTensorImpl()->set_wrapped_number(true);
    return value = std::move(wrapped), true;
  }

  void store(const Layout& layout, const at::Tensor& result, const Ref& slot) const {
    Ref wrapped(THPVariable_Wrap(result));
    if (layout.describes(result)) {
      checked(PyDict_SetItem(values_, slot, wrapped));
    } else {
      call(store_, layout.object, wrapped, values_, slot);
    }
  }

  PyObject *layouts_, *values_, *numbers_;
  Ref describe_ = py->named("describe"), run_instruction_ = py->named("run_instruction"),
      store_ = py->named("store");
  c10::Stack stack_;
  HeldWarnings warnings_;
};

// Up to instruction `end`, or until a signal has arrived. After an error, `run.done` is at its op.
inline void interpret(PyObject* program, PyObject* run, PyObject* arrived, int64_t end) {
  static PyObject* done = name("done");
  Ref instructions = attribute(program, "instructions"), layouts = attribute(program, "layouts");
  Ref values = attribute(run, "values"), numbers = attribute(run, "numbers"),
      live = attribute(run, "live");
  Interpreter interpreter(layouts, values, numbers);
  for (int64_t i = to_int(attribute(run, done)); i < end && !PyList_GET_SIZE(arrived);) {
    PyObject* instruction = items(instructions).at(i);
    interpreter.run(instruction);
    checked(PyObject_SetAttr(run, done, integer(++i)));
    interpreter.free_dead(instruction, live);
    checked(PyErr_CheckSignals());
  }
}

}  // namespace torch_lazy
