// Engines and sinks from Python.
#include "python/remote.hpp"

#include "engine.hpp"

namespace lazyload::python {
namespace {

constexpr char kEngineCapsule[] = "lazyload.Engine";
constexpr char kSinkCapsule[] = "lazyload.Sink";

template <typename T>
std::vector<T> unpack(PyObject* bytes) {
  char* data;
  Py_ssize_t size;
  checked(PyBytes_AsStringAndSize(bytes, &data, &size) == 0);
  require(size % sizeof(T) == 0, "a packed list is cut off");
  std::vector<T> values(size / sizeof(T));
  if (size > 0) std::memcpy(static_cast<void*>(values.data()), data, size);
  return values;
}

template <typename Pair>
PyObject* pack(const std::vector<Pair>& values) {
  std::vector<u64> pairs;
  for (const auto& [first, second] : values) pairs.insert(pairs.end(), {first, second});
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(pairs.data()), 8 * pairs.size());
}

template <typename T, typename... Arguments>
PyObject* wrap_sink(Arguments... arguments) {
  std::unique_ptr<Sink> sink;
  without_gil([&] { sink = std::make_unique<T>(arguments...); });
  return wrap<Sink, kSinkCapsule>(std::move(sink));
}

Engine& engine_of(PyObject* capsule) { return unwrap<Engine, kEngineCapsule>(capsule); }

Sink& sink_of(PyObject* capsule) { return unwrap<Sink, kSinkCapsule>(capsule); }

Segment parse_segment(PyObject* item) {
  unsigned long long nbytes, offset = 0, file_bytes = 0;
  long long mtime_ns = 0;
  PyObject* origin;
  checked(PyArg_ParseTuple(item, "KO|KKL", &nbytes, &origin, &offset, &file_bytes, &mtime_ns));
  if (PyBytes_Check(origin)) {
    return {nbytes, {PyBytes_AsString(origin), file_bytes, mtime_ns}, offset, {}};
  }
  if (PyLong_Check(origin)) {
    unsigned long long pointer, stream = 0;
    int device = Memory::kHost;
    checked(PyArg_ParseTuple(item, "KK|iK", &nbytes, &pointer, &device, &stream));
    return {nbytes, {}, 0, {}, {}, Memory{pointer, device, stream}};
  }
  if (PyTuple_Check(origin)) return {nbytes, {}, offset, {}, parse_remote(origin)};
  return {nbytes, {}, 0, [read = share(origin)](Span span, u8* to) {
            const WithGil gil;
            const Owned bytes(
                checked(PyObject_CallFunction(read.get(), "KK", span.begin, span.size())));
            const char* data = checked(PyBytes_AsString(bytes.get()));
            require(static_cast<u64>(PyBytes_Size(bytes.get())) == span.size(), "a short read");
            std::memcpy(to, data, span.size());
          }};
}

PyObject* open_engine(PyObject* args) {
  PyObject *items, *records;
  int io, workers, is_network, is_shared;
  unsigned long long buffer_bytes;
  checked(PyArg_ParseTuple(args, "O!OiiKpp", &PyList_Type, &items, &records, &io, &workers,
                           &buffer_bytes, &is_network, &is_shared));
  const Settings settings{static_cast<Io>(io), workers, buffer_bytes, is_network != 0,
                          is_shared != 0};
  std::vector<Segment> segments;
  for (Py_ssize_t n = 0; n < PyList_Size(items); ++n) {
    segments.push_back(parse_segment(PyList_GetItem(items, n)));
  }
  return wrap<Engine, kEngineCapsule>(
      std::make_unique<Engine>(std::move(segments), unpack<Span>(records), settings));
}

ProgressCallback progress_of(PyObject* callback) {
  return [callback](u64 moved_bytes, bool advanced) {
    const WithGil gil;
    checked(PyErr_CheckSignals() == 0);
    const Owned holds(checked(PyObject_CallFunction(callback, "Ki", moved_bytes, int{advanced})));
    return holds.get() == Py_True;
  };
}

PyObject* run(PyObject* args) {
  PyObject *engine_capsule, *packed_copies, *packed_spans, *sink_capsule, *callback;
  checked(PyArg_ParseTuple(args, "OOOOO", &engine_capsule, &packed_copies, &packed_spans,
                           &sink_capsule, &callback));
  Engine& engine = engine_of(engine_capsule);
  Sink& sink = sink_of(sink_capsule);
  const auto copies = unpack<u64>(packed_copies);
  const auto to_checksum = unpack<Span>(packed_spans);
  std::vector<Checksum> checksums;
  without_gil([&] { checksums = engine.run(copies, to_checksum, sink, progress_of(callback)); });
  return pack(checksums);
}

PyObject* quantize(PyObject* args) {
  PyObject *engine_capsule, *packed, *sink_capsule, *callback;
  checked(PyArg_ParseTuple(args, "OOOO", &engine_capsule, &packed, &sink_capsule, &callback));
  Engine& engine = engine_of(engine_capsule);
  Sink& sink = sink_of(sink_capsule);
  const auto matrices = unpack<u64>(packed);
  std::vector<Checksum> checksums;
  without_gil([&] { checksums = engine.quantize(matrices, sink, progress_of(callback)); });
  return pack(checksums);
}

PyObject* quantize_block(PyObject* args) {
  PyObject *engine_capsule, *packed;
  unsigned long long address;
  checked(PyArg_ParseTuple(args, "OOK", &engine_capsule, &packed, &address));
  Engine& engine = engine_of(engine_capsule);
  const Matrix matrix = decode_matrices(unpack<u64>(packed)).at(0);
  without_gil(
      [&] { quantize_in_memory(matrix, reinterpret_cast<const u8*>(address), engine.ring()); });
  return Py_BuildValue("");
}

PyObject* rest(PyObject* args) {
  PyObject* capsule;
  checked(PyArg_ParseTuple(args, "O", &capsule));
  Engine& engine = engine_of(capsule);
  without_gil([&] { engine.release(); });
  return PyUnicode_DecodeFSDefault(engine.ring().pin_failure().c_str());
}

PyObject* null_sink(PyObject*) { return wrap_sink<NullSink>(); }

PyObject* host_sink(PyObject* args) {
  int transient;
  checked(PyArg_ParseTuple(args, "p", &transient));
  return wrap_sink<HostSink>(transient != 0);
}

PyObject* cuda_sink(PyObject* args) {
  int device;
  unsigned long long stream;
  checked(PyArg_ParseTuple(args, "iK", &device, &stream));
  return wrap_sink<CudaSink>(device, stream);
}

PyObject* reserve(PyObject* args) {
  const char* path;
  unsigned long long nbytes;
  checked(PyArg_ParseTuple(args, "yK", &path, &nbytes));
  without_gil([&] { reserve_file(path, nbytes); });
  return Py_BuildValue("");
}

PyObject* file_sink(PyObject* args) {
  const char* path;
  PyObject* records;
  int is_shared;
  checked(PyArg_ParseTuple(args, "yOp", &path, &records, &is_shared));
  return wrap_sink<FileSink>(path, unpack<Span>(records), is_shared != 0);
}

PyObject* write_file(PyObject* args) {
  PyObject* capsule;
  unsigned long long address, offset, run, count, stride;
  checked(PyArg_ParseTuple(args, "OKKKKK", &capsule, &address, &offset, &run, &count, &stride));
  auto& sink = dynamic_cast<FileSink&>(sink_of(capsule));
  const Rows rows{0, offset, run, count, run, stride};
  without_gil([&] { sink.write(reinterpret_cast<const u8*>(address), rows); });
  return Py_BuildValue("");
}

PyObject* finish_file(PyObject* args) {
  PyObject* capsule;
  checked(PyArg_ParseTuple(args, "O", &capsule));
  auto& sink = dynamic_cast<FileSink&>(sink_of(capsule));
  std::vector<Share> shares;
  without_gil([&] { shares = sink.finish(); });
  return pack(shares);
}

}  // namespace

PyMethodDef engine_functions[] = {
    exported<open_engine>("open_engine"),
    exported<run>("run"),
    exported<quantize>("quantize"),
    exported<quantize_block>("quantize_block"),
    exported<rest>("rest"),
    exported<null_sink>("null_sink"),
    exported<host_sink>("host_sink"),
    exported<cuda_sink>("cuda_sink"),
    exported<reserve>("reserve_file"),
    exported<file_sink>("file_sink"),
    exported<write_file>("write_file"),
    exported<finish_file>("finish_file"),
    {},
};

}  // namespace lazyload::python
