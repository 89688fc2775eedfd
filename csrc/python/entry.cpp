// A short way from Python to the dispatcher. PyTorch's entry for custom operators boxes every
// argument, which takes longer than a small operator does. This one takes plain tensors and numbers
// itself, and passes any other call to that entry, which also words the errors about types.
#include "python/values.h"

namespace gpuops::python {
namespace {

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

template <class Op, class Result, class... Parameters, size_t... Place>
PyObject* call(std::index_sequence<Place...>, PyObject* overload, PyObject* given) {
  std::tuple<Argument<Parameters>...> arguments;
  if (torch_function_mode_enabled() || PyTuple_Size(given) != sizeof...(Parameters) ||
      !(std::get<Place>(arguments).read(PyTuple_GetItem(given, Place)) && ...)) {
    return PyObject_CallObject(overload, given);
  }
  HeldWarnings warnings;
  Result result = without_interpreter_lock(
      warnings, [&] { return dispatch<Op>(std::get<Place>(arguments).value...); });
  return warnings.raise() ? to_python(std::move(result)) : nullptr;
}

template <class Op, class Result, class... Parameters>
PyCFunction entry_of(Handle<Op, Result(Parameters...)>) {
  return [](PyObject* overload, PyObject* given) -> PyObject* {
    try {
      return call<Op, Result, Parameters...>(std::index_sequence_for<Parameters...>(), overload,
                                             given);
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    } catch (const std::exception&) {
      torch::translate_exception_to_python(std::current_exception());
      return nullptr;
    }
  };
}

// bind(name, overload) returns the entry of that operator, which takes every argument by position.
PyObject* bind(PyObject*, PyObject* arguments) {
  const char* name = nullptr;
  PyObject *overload = nullptr, *entry = nullptr;
  if (!PyArg_ParseTuple(arguments, "sO", &name, &overload)) return nullptr;
  for_each_operator([&](auto op) {
    static PyMethodDef method{"entry", entry_of(dispatch<decltype(op)>), METH_VARARGS, nullptr};
    if (kNameOf<decltype(op)> == name) entry = PyCFunction_New(&method, overload);
  });
  return entry ? entry : PyErr_Format(PyExc_KeyError, "%s", name);
}

PyMethodDef functions[] = {{"bind", bind, METH_VARARGS, nullptr}, {}};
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
