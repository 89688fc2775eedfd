// A short way from Python to the dispatcher. PyTorch's entry for custom operators boxes every
// argument, which takes longer than a small operator does. This one takes plain tensors and numbers
// itself, and passes any other call to that entry, which also words the errors about types.
#include <ATen/PythonTorchFunctionTLS.h>

#include "python/values.h"

namespace gpuops::python {
namespace {

// What each function is bound to: a tuple, of which the last two have an item for each argument.
enum Binding { kGeneralEntry, kNames, kDefaults };

// Python's warnings can only be raised once the interpreter's lock is held again.
class HeldWarnings : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override { held_.push_back(warning); }

  // Returns false if a warning became an error.
  bool raise() const {
    return std::all_of(held_.begin(), held_.end(), [](const c10::Warning& warning) {
      const bool is_user = std::holds_alternative<c10::UserWarning>(warning.type());
      return PyErr_WarnEx(is_user ? PyExc_UserWarning : PyExc_DeprecationWarning,
                          warning.msg().c_str(), /*stack_level=*/1) == 0;
    });
  }

 private:
  std::vector<c10::Warning> held_;
};

template <class Work>
auto without_interpreter_lock(HeldWarnings& warnings, Work work) {
  const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
  const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> state(PyEval_SaveThread(),
                                                                       PyEval_RestoreThread);
  return work();
}

// Finds each argument by position, by name, or as its default. Returns false for any left over.
template <size_t Count>
bool find_arguments(PyObject* (&found)[Count], PyObject* binding, PyObject* positional,
                    PyObject* named) {
  const Py_ssize_t given = PyTuple_Size(positional);
  Py_ssize_t unused = named ? PyDict_Size(named) : 0;
  for (Py_ssize_t i = 0; i < Py_ssize_t{Count}; ++i) {
    const auto own = [&](Binding part) {
      return PyTuple_GetItem(PyTuple_GetItem(binding, part), i);
    };
    if (i < given) {
      found[i] = PyTuple_GetItem(positional, i);
    } else if (unused > 0 && (found[i] = PyDict_GetItem(named, own(kNames)))) {
      --unused;
    } else {
      found[i] = own(kDefaults);
    }
  }
  return given <= Py_ssize_t{Count} && unused == 0;
}

template <const char* Name, class Result, class... Parameters, size_t... Place>
PyObject* call(dispatch::Operator<Name, Result, Parameters...> op, std::index_sequence<Place...>,
               PyObject* binding, PyObject* positional, PyObject* named) {
  PyObject* objects[sizeof...(Parameters)];
  std::tuple<Argument<Parameters>...> arguments;
  if (at::impl::torch_function_mode_enabled() ||
      !find_arguments(objects, binding, positional, named) ||
      !(std::get<Place>(arguments).read(objects[Place]) && ...)) {
    return PyObject_Call(PyTuple_GetItem(binding, kGeneralEntry), positional, named);
  }
  HeldWarnings warnings;
  Result result =
      without_interpreter_lock(warnings, [&] { return op(std::get<Place>(arguments).value...); });
  return warnings.raise() ? to_python(std::move(result)) : nullptr;
}

template <const auto& Op>
PyObject* enter(PyObject* binding, PyObject* positional, PyObject* named) {
  try {
    return call(Op, std::make_index_sequence<Op.kArgumentCount>(), binding, positional, named);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
    return nullptr;
  }
}

template <const auto& Op>
PyMethodDef define(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(enter<Op>)),
          METH_VARARGS | METH_KEYWORDS, nullptr};
}

PyMethodDef entries[] = {
    define<dispatch::split>("split"),   define<dispatch::split_equal>("split_equal"),
    define<dispatch::concat>("concat"), define<dispatch::vstack>("vstack"),
    define<dispatch::gather>("gather"), define<dispatch::scatter_sum>("scatter_sum"),
    define<dispatch::matmul>("matmul"), define<dispatch::grouped_matmul>("grouped_matmul"),
};

// bind(name, binding) returns the entry of that operator.
PyObject* bind(PyObject*, PyObject* arguments) {
  const char* name = nullptr;
  PyObject* binding = nullptr;
  if (!PyArg_ParseTuple(arguments, "sO!", &name, &PyTuple_Type, &binding)) return nullptr;
  for (PyMethodDef& entry : entries) {
    if (std::string_view(entry.ml_name) == name) return PyCFunction_New(&entry, binding);
  }
  return PyErr_Format(PyExc_KeyError, "%s", name);
}

PyObject* operators(PyObject*, PyObject*) {
  PyObject* names = PyTuple_New(std::size(entries));
  for (size_t i = 0; names && i < std::size(entries); ++i) {
    PyObject* const name = PyUnicode_FromString(entries[i].ml_name);
    if (!name || PyTuple_SetItem(names, i, name) != 0) Py_CLEAR(names);
  }
  return names;
}

PyMethodDef functions[] = {
    {"operators", operators, METH_NOARGS, nullptr}, {"bind", bind, METH_VARARGS, nullptr}, {}};
PyModuleDef definition{PyModuleDef_HEAD_INIT, "_C_entry", nullptr, -1, functions};

}  // namespace
}  // namespace gpuops::python

PyMODINIT_FUNC PyInit__C_entry() {
  if (!gpuops::python::knows_tensor_layout()) {
    PyErr_SetString(PyExc_ImportError, "this torch keeps tensors in another layout");
    return nullptr;
  }
  return PyModule_Create(&gpuops::python::definition);
}
