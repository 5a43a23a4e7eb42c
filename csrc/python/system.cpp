// Questions about mounts, memory and GPUs, and the scan of a pickle. None needs an engine.
#include "python/binding.hpp"

#include "gpu_info.hpp"
#include "pickle_scan.hpp"
#include "sink.hpp"

namespace lazyload::python {
namespace {

PyObject* on_network(PyObject* args) {
  const char* path;
  checked(PyArg_ParseTuple(args, "y", &path));
  bool answer = false;
  without_gil([&] { answer = is_on_network(path); });
  return PyBool_FromLong(answer);
}

PyObject* resident(PyObject* args) {
  unsigned long long address, nbytes;
  checked(PyArg_ParseTuple(args, "KK", &address, &nbytes));
  return PyLong_FromUnsignedLongLong(resident_bytes({address, address + nbytes}));
}

PyObject* scan(PyObject* args) {
  const char* data;
  Py_ssize_t nbytes;
  unsigned long long depth, objects, storages;
  checked(PyArg_ParseTuple(args, "y#KKK", &data, &nbytes, &depth, &objects, &storages));
  return PyLong_FromUnsignedLongLong(
      scan_pickle(reinterpret_cast<const u8*>(data), nbytes, {depth, objects, storages}));
}

int device_argument(PyObject* args) {
  int device;
  checked(PyArg_ParseTuple(args, "i", &device));
  return device;
}

PyObject* driver_info(PyObject*) {
  return Py_BuildValue("ii", cuda::driver_version(), cuda::device_count());
}

PyObject* gpu_uuid(PyObject* args) {
  const std::string uuid = cuda::device_uuid(device_argument(args));
  return PyBytes_FromStringAndSize(uuid.data(), uuid.size());
}

PyObject* gpu_info(PyObject* args) {
  const GpuReport gpu = describe_gpu(device_argument(args));
  return Py_BuildValue("sKKN", gpu.name.c_str(), gpu.memory.free_bytes, gpu.memory.total_bytes,
                       PyBool_FromLong(gpu.has_watchdog));
}

PyObject* gpu_round_trip(PyObject* args) {
  round_trip(device_argument(args));
  return Py_BuildValue("");
}

}  // namespace

PyMethodDef system_functions[] = {
    exported<on_network>("is_on_network"),
    exported<resident>("resident_bytes"),
    exported<scan>("scan_pickle"),
    exported<driver_info>("driver_info"),
    exported<gpu_uuid>("gpu_uuid"),
    exported<gpu_info>("gpu_info"),
    exported<gpu_round_trip>("gpu_round_trip"),
    {},
};

}  // namespace lazyload::python
