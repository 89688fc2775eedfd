// Python objects as an operator's arguments, and its results as Python objects.
#pragma once

#include "ops/operators.h"
#include "torch_compat/python_tensors.h"

namespace gpuops::python {

// read() takes only the plainest form of a type, and otherwise returns false with no error set.
template <class Parameter>
struct Argument;

template <>
struct Argument<bool> {
  bool value;

  bool read(PyObject* object) { return (value = object == Py_True) || object == Py_False; }
};

template <>
struct Argument<int64_t> {
  int64_t value;

  bool read(PyObject* object) {
    if (!PyLong_CheckExact(object)) return false;
    int overflows = 0;
    value = PyLong_AsLongLongAndOverflow(object, &overflows);
    // A SymInt keeps the most negative numbers on the heap.
    return !overflows && c10::SymInt::check_range(value);
  }
};

template <>
struct Argument<c10::SymInt> : Argument<int64_t> {};

template <>
struct Argument<double> {
  double value;

  bool read(PyObject* object) {
    if (!PyFloat_CheckExact(object)) return false;
    value = PyFloat_AsDouble(object);
    return true;
  }
};

template <>
struct Argument<std::optional<double>> {
  std::optional<double> value;

  bool read(PyObject* object) {
    if (PyFloat_CheckExact(object)) value = PyFloat_AsDouble(object);
    return value || object == Py_None;
  }
};

// Only torch's own entry can read a dtype.
template <>
struct Argument<at::ScalarType> {
  at::ScalarType value;

  bool read(PyObject*) { return false; }
};

template <>
struct Argument<Text> {
  Text value;

  bool read(PyObject* object) {
    Py_ssize_t length = 0;
    const char* text = PyUnicode_AsUTF8AndSize(object, &length);
    if (!text) return PyErr_Clear(), false;
    value = {text, static_cast<size_t>(length)};
    return true;
  }
};

template <>
struct Argument<Input> {
  at::Tensor value;

  bool read(PyObject* object) {
    if (!is_plain_tensor(object)) return false;
    value = tensor_in(object);
    return true;
  }
};

template <>
struct Argument<OptionalInput> {
  std::optional<at::Tensor> value;

  bool read(PyObject* object) {
    if (is_plain_tensor(object)) value = tensor_in(object);
    return value || object == Py_None;
  }
};

// Holds the items of a list, which another thread may change during the call.
class Items {
 public:
  ~Items() { Py_XDECREF(tuple_); }

  template <class Values, class Read>
  bool read_each(PyObject* object, Values& values, Read read) {
    // torch.Size is a subclass of tuple.
    if (!PyList_CheckExact(object) && !PyTuple_Check(object)) return false;
    tuple_ = PySequence_Tuple(object);
    if (!tuple_) return PyErr_Clear(), false;
    const Py_ssize_t count = PyTuple_Size(tuple_);
    values.reserve(count);
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (!read(PyTuple_GetItem(tuple_, i))) return false;
    }
    return true;
  }

 private:
  PyObject* tuple_ = nullptr;
};

// The tensors are borrowed from the items. Counting a second owner for each would take longer than
// all else that is done for it.
template <>
struct Argument<at::TensorList> : Items {
  using Borrowing = c10::MaybeOwnedTraits<at::Tensor>;
  c10::SmallVector<at::Tensor, 16> value;

  ~Argument() {
    for (at::Tensor& tensor : value) Borrowing::destroyBorrow(tensor);
  }

  bool read(PyObject* object) {
    return read_each(object, value, [this](PyObject* item) {
      if (!is_plain_tensor(item)) return false;
      value.push_back(Borrowing::createBorrow(tensor_in(item)));
      return true;
    });
  }
};

template <>
struct Argument<c10::SymIntArrayRef> : Items {
  c10::SmallVector<c10::SymInt, 16> value;

  bool read(PyObject* object) {
    return read_each(object, value, [this](PyObject* item) {
      Argument<int64_t> number;
      if (!number.read(item)) return false;
      value.emplace_back(number.value);
      return true;
    });
  }
};

inline PyObject* to_python(at::Tensor&& tensor) { return THPVariable_Wrap(std::move(tensor)); }

inline PyObject* to_python(Tensors&& tensors) {
  PyObject* list = PyList_New(static_cast<Py_ssize_t>(tensors.size()));
  for (size_t i = 0; list && i < tensors.size(); ++i) {
    PyObject* const item = to_python(std::move(tensors[i]));
    if (!item || PyList_SetItem(list, static_cast<Py_ssize_t>(i), item) != 0) Py_CLEAR(list);
  }
  return list;
}

template <class... Results>
PyObject* to_python(std::tuple<Results...>&& results) {
  PyObject* const list =
      to_python(std::apply([](auto&... each) { return Tensors{std::move(each)...}; }, results));
  PyObject* const tuple = list ? PyList_AsTuple(list) : nullptr;
  Py_XDECREF(list);
  return tuple;
}

}  // namespace gpuops::python
