// What the entry needs of libtorch_python. Its own headers bring in pybind11, which would tie the
// build to one Python version. If a release changes one of these, the module fails to import, and
// calls take PyTorch's entry.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/Tensor.h>
#include <torch/version.h>
// torch 2.9 asks for Python 3.9's stable ABI, which cannot read a string without a copy.
#undef Py_LIMITED_API
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

extern PyObject* THPVariableClass;
extern PyObject* ParameterClass;
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 10
#define GPUOPS_TENSORS_MAY_BE_BORROWED
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);
#else
PyObject* THPVariable_Wrap(at::TensorBase&& tensor);
#endif

namespace torch {
void translate_exception_to_python(const std::exception_ptr& error);
}

namespace gpuops::python {

using at::impl::torch_function_mode_enabled;

// A subclass may override any operator.
inline bool is_plain_tensor(PyObject* object) {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  return type == THPVariableClass || type == ParameterClass;
}

inline const at::Tensor& tensor_in(PyObject* object) {
  struct Start {
    PyObject head;
#ifdef GPUOPS_TENSORS_MAY_BE_BORROWED
    bool is_borrowed;  // as in c10::MaybeOwned
#endif
    at::Tensor tensor;
  };
  return reinterpret_cast<Start*>(object)->tensor;
}

// Whether tensor_in() holds for the running release.
inline bool knows_tensor_layout() {
  const auto probe = at::detail::make_tensor<c10::TensorImpl>(
      c10::DispatchKeySet(c10::DispatchKey::Meta), caffe2::TypeMeta::Make<float>(), at::kMeta);
  PyObject* const object = THPVariable_Wrap(at::Tensor(probe));
  const bool knows = object && tensor_in(object).is_same(probe);
  Py_XDECREF(object);
  return knows;
}

}  // namespace gpuops::python
