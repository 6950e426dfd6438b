"""Inductor's module, taken apart: its kernels become one C++ file, and its `call` stands alone.

Inductor would run the C++ compiler once for each kernel, and most of that time goes on headers.
"""

import ast
import re
from collections.abc import Collection
from dataclasses import dataclass

from torch_lazy.backends.inductor.cpu.memory_plan import plan_memory
from torch_lazy.backends.inductor.cpu.steps import Steps, steps_of
from torch_lazy.backends.inductor.kernels.library import source_of

_BINDINGS = r"""
#include <Python.h>
#include <string>
#include <vector>

static void* (*data_of)(PyObject*);

// Each argument travels in 8 bytes, so that only a few lines are compiled for each kernel.
union Word { void* pointer; int64_t integer; double real; };
struct Kernel { void (*call)(const Word*); const char* kinds; };

static PyObject* run(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  auto kernel = static_cast<const Kernel*>(PyLong_AsVoidPtr(self));
  std::string failure;
  try {
    std::vector<Word> words(count);
    for (Py_ssize_t i = 0; i < count; i++) {
      if (kernel->kinds[i] == 'p') words[i].pointer = data_of(arguments[i]);
      else if (kernel->kinds[i] == 'i') words[i].integer = PyLong_AsLongLong(arguments[i]);
      else words[i].real = PyFloat_AsDouble(arguments[i]);
    }
    if (PyErr_Occurred()) return nullptr;
    PyThreadState* state = PyEval_SaveThread();
    try { kernel->call(words.data()); }
    catch (const std::exception& error) { failure = error.what(); }
    PyEval_RestoreThread(state);
  } catch (const std::exception& error) { failure = error.what(); }
  if (failure.empty()) Py_RETURN_NONE;
  PyErr_SetString(PyExc_RuntimeError, failure.c_str());
  return nullptr;
}

static PyMethodDef method = {"kernel", (PyCFunction)(void*)run, METH_FASTCALL, nullptr};
static const Kernel kernels[] = {KERNELS};

extern "C" PyObject* kernel_number(int number, void* data_pointer_function) {
  data_of = reinterpret_cast<decltype(data_of)>(data_pointer_function);
  PyObject* self = PyLong_FromVoidPtr(const_cast<Kernel*>(&kernels[number]));
  PyObject* function = self ? PyCFunction_New(&method, self) : nullptr;
  Py_XDECREF(self);
  return function;
}
"""

# Sigmoid negates first.
_FUNCTION_CALL = re.compile(r"\b(tmp\d+(?:\.neg\(\))?)\.(erf|exp|log|tanh)\(\)")

# A vector's `store` takes any pointer, so one of a wider type would silently overrun its buffer.
_STORE = re.compile(r"^[ \t]*(tmp\d+)\.store\((\w*out_ptr\d+)", re.MULTILINE)
_CHECKED_STORE = r"static_assert(fits<decltype(\1), decltype(\2)>);\g<0>"
_FITS = """
template <class Vector, class Pointer, class = void> constexpr bool fits = true;  // A mask checks.
template <class Vector, class T>
constexpr bool fits<Vector, T*, std::void_t<typename Vector::value_type>> =
    sizeof(typename Vector::value_type) == sizeof(T);
"""

_INCLUDE = re.compile(r"^[ \t]*#include .*$", re.MULTILINE)
_MEMBERS = {"p": "pointer", "i": "integer", "f": "real"}

_Kernel = tuple[tuple[str, ...], str]
"""Its arguments' C types, and its source."""


@dataclass(frozen=True, slots=True)
class Parts:
    python: str
    """It defines `call`, and keeps only the statements that this needs."""
    steps: Steps | None
    """The same `call`, for the native path."""
    cpp: str | None
    kernels: dict[str, int]
    """Each one's number in the C++, by name."""


def take_apart(source: str, supplied: Collection[str], symbols: int) -> Parts:
    """The `supplied` names are not defined. `call` takes that many `symbols` after its tensors."""
    kernels: dict[_Kernel, int] = {}
    numbers: dict[str, int] = {}
    statements = []
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="cpp_pybinding"), args)):
                types, code = map(ast.literal_eval, args)
                numbers[name] = kernels.setdefault((tuple(types), code), len(kernels))
            case _:
                statements.append(statement)
    module = ast.Module(statements, [])
    (call,) = (x for x in ast.walk(module) if isinstance(x, ast.FunctionDef) and x.name == "call")
    plan_memory(call)
    python = ast.unparse(ast.Module(_needed(statements, {*supplied, *numbers}), []))
    distinct = list(kernels)
    kinds = {name: _kinds(distinct[number][0]) for name, number in numbers.items()}
    cpp = _one_file(distinct) if kernels else None
    return Parts(python, steps_of(call, symbols, kinds), cpp, numbers)


def _kinds(types: tuple[str, ...]) -> str:
    return "".join("p" if "*" in x else "i" if "int" in x else "f" for x in types)


def _needed(statements: list[ast.stmt], supplied: set[str]) -> list[ast.stmt]:
    wanted, kept = {"call"}, []
    for statement in reversed(statements):
        if wanted & _defined_by(statement) - supplied:
            kept.append(statement)
            wanted |= {each.id for each in ast.walk(statement) if isinstance(each, ast.Name)}
    return kept[::-1]


def _defined_by(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.Import(names) | ast.ImportFrom(names=names):
            return {each.asname or each.name.partition(".")[0] for each in names}
        case ast.Assign([ast.Name(name)]) | ast.FunctionDef(name) | ast.ClassDef(name):
            return {name}
    return set()


def _one_file(kernels: list[_Kernel]) -> str:
    includes = dict.fromkeys(x.strip() for _, code in kernels for x in _INCLUDE.findall(code))
    functions = source_of("vector_math")
    parts, table = [*includes, functions, _FITS], []
    for number, (types, code) in enumerate(kernels):
        body = _INCLUDE.sub("", code).replace('extern "C"', "static")
        body = _FUNCTION_CALL.sub(r"quick::\2(\1)", _STORE.sub(_CHECKED_STORE, body))
        parts.append(f"namespace k{number} {{{body}}}")
        kinds = _kinds(types)
        arguments = ", ".join(
            f"({type_}) w[{i}].{_MEMBERS[kind]}"
            for i, (type_, kind) in enumerate(zip(types, kinds, strict=True))
        )
        table.append(f'{{[](const Word* w) {{ k{number}::kernel({arguments}); }}, "{kinds}"}}')
    return "\n".join([*parts, _BINDINGS.replace("KERNELS", ",\n".join(table))])
