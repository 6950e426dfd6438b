// A cache in front of Python's recording kernels. It watches one record a call, and from then on
// records equal calls itself, as `Recorder.record` and `Tape.append` would. All else goes to
// Python.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/flat_hash_map.h>

#include <memory>

#include "call_key.h"
#include "storages.h"

namespace torch_lazy {

constexpr size_t kMaxKnownCalls = 1 << 16;

struct KnownCall {
  struct Return {
    std::optional<Layout> result;
    int64_t argument = -1;  // With neither, it is an undefined tensor.
  };

  std::vector<int64_t> words;
  Ref signature, flags;
  std::vector<Return> returns;
  Sizes written;
};

using KnownCalls = ska::flat_hash_map<uint64_t, std::shared_ptr<const KnownCall>>;
inline auto& known_calls = *new KnownCalls;

inline void forget_calls() {
  KnownCalls dropped;  // Freeing a signature runs Python code.
  dropped.swap(known_calls);
}

// Null if the device has not been used.
inline Ref open_tape(PyObject* ordinal) {
  PyObject* state = PyDict_GetItem(py->states, ordinal);
  return state ? attribute(state, py->tape_name) : Ref();
}

// An operand's bare storage or its buffer. It has neither if it is no tensor.
struct Place {
  ResultStorage* bare = nullptr;
  PyObject* buffer = nullptr;

  const void* identity() const { return bare ? static_cast<void*>(bare) : buffer; }
  Ref slot() const { return bare ? integer(bare->slot) : Ref::to(py->buffer.slot(buffer)); }
};

using Places = c10::SmallVector<Place, 8>;

inline bool find_places(const CallKey& key, PyObject* tape, Places& places) {
  for (const auto& operand : key.operands) {
    Place& place = places.emplace_back();
    if (!operand.storage) continue;
    place.bare = ResultStorage::if_bare(operand.storage);
    if (place.bare ? place.bare->tape != tape : !(place.buffer = buffer_of(operand.storage)))
      return false;
  }
  return true;
}

inline bool is_within_limits(const CallKey& key, PyObject* limits) {
  if (limits == Py_None) return true;
  PyObject *low = items(limits)[0], *high = items(limits)[1];
  for (const auto& [storage, held] : key.operands) {
    PyObject* number = held;
    if (storage || number == Py_None) continue;
    if (PyFloat_Check(high) && PyFloat_Check(number) && !std::isfinite(PyFloat_AS_DOUBLE(number)))
      continue;
    if (!checked(PyObject_RichCompareBool(low, number, Py_LE))) return false;
    if (!checked(PyObject_RichCompareBool(number, high, Py_LE))) return false;
  }
  return true;
}

inline bool writes_a_shared_buffer(const KnownCall& known, const Places& places) {
  for (int64_t written : known.written) {
    for (const Place& other : places) {
      if (&other != &places[written] && other.identity() == places[written].identity()) return true;
    }
  }
  return false;
}

inline int64_t take_slots(PyObject* tape, int64_t count) {
  int64_t first = to_int(py->tape.slots(tape));
  py->tape.slots.set(tape, integer(first + count));
  return first;
}

inline void add_input(PyObject* tape, PyObject* buffer) {
  NoCollection no_collection;
  Ref weak(PyWeakref_NewRef(buffer, nullptr)), slot = integer(take_slots(tape, 1));
  append(py->tape.code(tape), py->buffer.layout(buffer));
  checked(PyDict_SetItem(py->tape.buffers(tape), slot, weak));
  checked(PyDict_SetItem(py->tape.inputs(tape), slot, py->buffer.data(buffer)));
  py->buffer.slot.set(buffer, slot);
}

inline at::Tensor new_result(PyObject* tape, const Layout& layout, c10::Device device) {
  auto storage = c10::make_intrusive<ResultStorage>(layout, device);
  storage->tape = tape;
  storage->slot = take_slots(tape, 1);
  keep_bare(storage);
  return layout.view(c10::Storage(std::move(storage)), c10::DispatchKeySet(c10::DispatchKey::Lazy),
                     0);
}

// As `source_lines.turn`, but None where that would have to add one.
inline PyObject* known_successor(PyObject* branch, PyObject* signature) {
  PyObject *found = py->latest(branch), *others = py->others(branch);
  if (found != Py_None && py->branch_signature(found) == signature) return found;
  if (others == Py_None || !(found = PyDict_GetItem(others, signature))) return Py_None;
  py->branch_signature.set(found, Ref::to(signature));
  py->latest.set(branch, Ref::to(found));
  return found;
}

inline bool has_room(PyObject* tape) {
  return py->tape.is_open(tape) == Py_True &&
         PyList_GET_SIZE(py->tape.code(tape)) <= to_int(py->tape.limit(tape));
}

// False if it has recorded nothing. Unless the tape's lock is held, it runs no Python code.
inline bool record(const KnownCall& known, const CallKey& key, c10::Stack& stack, size_t first,
                   bool is_locked) {
  PyObject *signature = known.signature, *ordinal = py->signature.ordinal(signature);
  Ref tape = open_tape(ordinal);
  if (!tape || !has_room(tape) ||
      PyDict_GetItem(py->buffer.attributes, py->watcher_name) != Py_None)
    return false;
  if (!is_within_limits(key, py->signature.limits(signature))) return false;

  Ref before = Ref::to(py->tape.branch(tape));
  Ref branch = Ref::to(before == Py_None ? Py_None : known_successor(before, signature));
  if (branch == Py_None || py->signature.can_fail(signature) == Py_True) {
    if (!is_locked) return false;
    branch = call(py->tape.follow, tape, signature);
    // A signal's handler or a finalizer may have recorded or cut.
    if (py->tape.branch(tape) != before || !has_room(tape)) return false;
  }

  // No Python code runs from here on.
  Places places;
  if (!find_places(key, tape, places) || writes_a_shared_buffer(known, places)) return false;
  for (const Place& each : places) {
    if (each.buffer && to_int(py->buffer.slot(each.buffer)) < 0) add_input(tape, each.buffer);
  }
  append(py->tape.code(tape), signature);
  for (size_t i = 0; i < places.size(); i++) {
    if (places[i].identity()) append(py->tape.code(tape), places[i].slot());
    append(py->tape.numbers(tape), key.operands[i].number);
  }
  for (int64_t i : known.written) {
    if (places[i].buffer) py->buffer.data.set(places[i].buffer, Ref::to(Py_None));
  }
  py->tape.branch.set(tape, branch);
  __builtin_prefetch(py->latest(branch));
  PyObject* counter = py->signature.counter(signature);
  py->count.set(counter, integer(to_int(py->count(counter)) + 1));

  c10::Device device(c10::kLazy, static_cast<c10::DeviceIndex>(to_int(ordinal)));
  for (const auto& [result, argument] : known.returns) {
    if (argument >= 0) {
      stack.push_back(c10::IValue(stack[first + argument]));
    } else {
      stack.emplace_back(result ? new_result(tape, *result, device) : at::Tensor());
    }
  }
  return true;
}

// Where each device's tape stood before a call went to Python.
struct TapeEnd {
  Ref tape, branch;
  Py_ssize_t numbers;
};

inline c10::SmallVector<TapeEnd, 2> tape_ends() {
  c10::SmallVector<TapeEnd, 2> ends;
  PyObject* state;
  for (Py_ssize_t position = 0; PyDict_Next(py->states, &position, nullptr, &state);) {
    Ref tape = attribute(state, py->tape_name);
    ends.push_back({tape, Ref::to(py->tape.branch(tape)), PyList_GET_SIZE(py->tape.numbers(tape))});
  }
  return ends;
}

// The signature, if the tape has grown by just one op, and that has the key's operands. Else null.
inline PyObject* only_new_op(const TapeEnd& end, const CallKey& key) {
  PyObject *tape = end.tape, *branch = py->tape.branch(tape);
  PyObject* parent =
      end.branch == Py_None ? py->tape.root(tape) : static_cast<PyObject*>(end.branch);
  if (py->tape.is_open(tape) != Py_True || branch == Py_None || py->latest(parent) != branch)
    return nullptr;
  auto code = items(py->tape.code(tape)),
       numbers = items(py->tape.numbers(tape)).slice(end.numbers);
  Places places;
  if (numbers.size() != key.operands.size() || !find_places(key, tape, places)) return nullptr;
  size_t position = code.size() - 1;
  for (size_t i = places.size(); i--;) {
    if (Py_TYPE(numbers[i]) != Py_TYPE(static_cast<PyObject*>(key.operands[i].number)))
      return nullptr;
    if (!places[i].identity()) continue;
    if (!PyLong_Check(code[position]) || to_int(code[position--]) != to_int(places[i].slot()))
      return nullptr;
  }
  return code[position] == py->branch_signature(branch) ? code[position] : nullptr;
}

inline void learn(const CallKey& key, PyObject* signature, Arguments results) {
  auto known = std::make_shared<KnownCall>();
  known->words.assign(key.words.begin(), key.words.end());
  known->signature = Ref::to(signature);
  known->flags = key.flags;
  known->written = to_sizes(py->signature.written(signature));
  for (PyObject* each : returns_of(signature, results.size())) {
    const c10::IValue& result = results[known->returns.size()];
    KnownCall::Return& returned = known->returns.emplace_back();
    if (Layout::is(each)) {
      // A hand-written kernel may return a view of what it recorded.
      if (!returned.result.emplace(each).describes(result.toTensor())) return;
    } else if (PyLong_Check(each)) {
      returned.argument = to_int(each);
    } else if (each != Py_None) {
      return;  // A list of tensors.
    }
  }
  if (known_calls.size() >= kMaxKnownCalls) forget_calls();
  auto displaced = std::exchange(known_calls[key.hash], std::move(known));
}

inline uint64_t operand_positions(const c10::OperatorHandle& op) {
  static auto& known = *new ska::flat_hash_map<const void*, uint64_t>;
  if (auto found = known.find(&op.schema()); found != known.end()) return found->second;
  Ref text(PyUnicode_FromString(c10::toString(op.operator_name()).c_str()));
  uint64_t positions = to_int(call(py->operand_positions, text));
  return known[&op.schema()] = positions;
}

inline std::shared_ptr<const KnownCall> known_call(const CallKey& key) {
  auto found = known_calls.find(key.hash);
  bool is_known = found != known_calls.end() &&
                  c10::IntArrayRef(found->second->words) == c10::IntArrayRef(key.words);
  return is_known ? found->second : nullptr;
}

// PyTorch's entry point for any kernel that is written in Python. The functor says which.
inline c10::BoxedKernel::InternalBoxedKernelFunction* python_kernel = nullptr;

inline void recording_kernel(c10::OperatorKernel* functor, const c10::OperatorHandle& op,
                             c10::DispatchKeySet keys, c10::Stack* stack) {
  auto in_python = [&] { python_kernel(functor, op, keys, stack); };
  const c10::FunctionSchema& schema = op.schema();
  size_t count = schema.arguments().size(), first = stack->size() - count;
  auto drop_arguments = [&] {
    stack->erase(stack->begin() + first, stack->begin() + first + count);
  };
  Gil gil;
  uint64_t positions = operand_positions(op);
  auto new_key = [&] { return CallKey(&schema, positions, Arguments(*stack).slice(first)); };
  if (TapeLock::is_surely_free()) {
    CallKey key = new_key();
    auto known = key.is_valid ? known_call(key) : nullptr;
    if (known && record(*known, key, *stack, first, false)) return drop_arguments();
  }
  TapeLock lock;
  CallKey key = new_key();
  if (!key.is_valid) return in_python();
  if (auto known = known_call(key))
    return record(*known, key, *stack, first, true) ? drop_arguments() : in_python();
  c10::Stack arguments(stack->begin() + first, stack->end());
  auto ends = tape_ends();
  in_python();
  CallKey after(&schema, positions, arguments);  // An `out=` tensor may have been resized.
  for (const TapeEnd& end : ends) {
    PyObject* signature =
        after.is_valid && after.words == key.words ? only_new_op(end, after) : nullptr;
    if (signature) learn(after, signature, Arguments(*stack).slice(first));
  }
}

}  // namespace torch_lazy
