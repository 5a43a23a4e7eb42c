// What every part of the Python interface needs: references, the GIL, and errors.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <cxxabi.h>

#include <cstring>
#include <memory>

#include "span.hpp"

namespace lazyload::python {

// The functions of each file here, up to an empty entry. lazyload/_native.pyi describes them.
extern PyMethodDef engine_functions[], remote_functions[], system_functions[];

// A Python exception is set, and is on its way out through C++ frames.
struct PythonError {};

template <typename T>
T checked(T result) {
  if (!result) throw PythonError{};
  return result;
}

struct Decref {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Decref>;

// The last copy must be destroyed with the GIL held.
inline std::shared_ptr<PyObject> share(PyObject* object) {
  Py_INCREF(object);
  return {object, Decref{}};
}

class WithGil {
 public:
  WithGil() : state_(PyGILState_Ensure()) {}
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

// No destructor retakes the GIL: at shutdown that ends a daemon thread by unwinding it, which
// inside a destructor would abort the process.
template <typename Work>
void without_gil(Work work) {
  PyThreadState* state = PyEval_SaveThread();
  std::exception_ptr failure;
  try {
    work();
  } catch (const abi::__forced_unwind&) {
    throw;
  } catch (...) {
    failure = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (failure) std::rethrow_exception(failure);
}

// For a catch block: sets the Python exception that stands for the one in flight.
void translate_exception();

template <PyObject* (*Function)(PyObject* args)>
constexpr PyMethodDef exported(const char* name) {
  const PyCFunction call = [](PyObject*, PyObject* args) -> PyObject* {
    try {
      return Function(args);
    } catch (const abi::__forced_unwind&) {
      throw;
    } catch (...) {
      translate_exception();
      return nullptr;
    }
  };
  return {name, call, METH_VARARGS, nullptr};
}

template <typename T, const char* kName>
PyObject* wrap(std::unique_ptr<T> value) {
  PyObject* capsule = checked(PyCapsule_New(value.get(), kName, [](PyObject* self) {
    delete static_cast<T*>(PyCapsule_GetPointer(self, kName));
  }));
  static_cast<void>(value.release());
  return capsule;
}

template <typename T, const char* kName>
T& unwrap(PyObject* capsule) {
  return *static_cast<T*>(checked(PyCapsule_GetPointer(capsule, kName)));
}

}  // namespace lazyload::python
