// The module lazyload._native, and its exceptions.
#include "python/binding.hpp"

#include "pickle_scan.hpp"
#include "transform.hpp"

namespace lazyload::python {
namespace {

PyObject* file_error;
PyObject* limit_error;
PyObject* value_fault;

void set_error(PyObject* type, const std::exception& error) {
  if (const Owned text{PyUnicode_DecodeFSDefault(error.what())}) PyErr_SetObject(type, text.get());
}

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    "lazyload._native",
    nullptr,
    -1,
    nullptr,
    nullptr,
    nullptr,
    nullptr,
    nullptr,
};

}  // namespace

void translate_exception() {
  try {
    throw;
  } catch (const PythonError&) {
  } catch (const ValueFault& fault) {
    if (const Owned details{Py_BuildValue("iI", int{fault.kind}, fault.tag)}) {
      PyErr_SetObject(value_fault, details.get());
    }
  } catch (const LimitError& error) {
    set_error(limit_error, error);
  } catch (const FileError& error) {
    set_error(file_error, error);
  } catch (const std::invalid_argument& error) {
    set_error(PyExc_ValueError, error);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    set_error(PyExc_RuntimeError, error);
  }
}

}  // namespace lazyload::python

extern "C" __attribute__((visibility("default"))) PyObject* PyInit__native() {
  using namespace lazyload::python;
  Owned module(PyModule_Create(&definition));
  file_error = PyErr_NewException("lazyload._native.FileError", nullptr, nullptr);
  limit_error = PyErr_NewException("lazyload._native.LimitError", file_error, nullptr);
  value_fault = PyErr_NewException("lazyload._native.ValueFault", nullptr, nullptr);
  if (!module || !file_error || !limit_error || !value_fault ||
      PyObject_SetAttrString(module.get(), "ValueFault", value_fault) != 0 ||
      PyObject_SetAttrString(module.get(), "FileError", file_error) != 0 ||
      PyObject_SetAttrString(module.get(), "LimitError", limit_error) != 0) {
    return nullptr;
  }
  for (PyMethodDef* functions : {engine_functions, remote_functions, system_functions}) {
    if (PyModule_AddFunctions(module.get(), functions) != 0) return nullptr;
  }
  return module.release();
}
