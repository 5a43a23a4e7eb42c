// HTTP requests from Python, and the callback that decides what follows a failed one.
#include "python/remote.hpp"

namespace lazyload::python {
namespace {

constexpr char kPoolCapsule[] = "lazyload.Pool";

std::shared_ptr<ConnectionPool> pool_of(PyObject* capsule) {
  return unwrap<std::shared_ptr<ConnectionPool>, kPoolCapsule>(capsule);
}

Route parse_route(PyObject* item) {
  const char* url;
  PyObject* headers;
  checked(PyArg_ParseTuple(item, "sO!", &url, &PyTuple_Type, &headers));
  Route route{url, {}};
  for (Py_ssize_t n = 0; n < PyTuple_Size(headers); ++n) {
    const char* line;
    checked(PyArg_Parse(PyTuple_GetItem(headers, n), "s", &line));
    route.headers.push_back(line);
  }
  return route;
}

// Latin-1 keeps every byte that a server sends.
PyObject* text_of(const std::string& text) {
  return checked(PyUnicode_DecodeLatin1(text.data(), text.size(), nullptr));
}

template <typename Items, typename Convert>
PyObject* tuple_of(const Items& items, Convert convert) {
  Owned tuple(checked(PyTuple_New(items.size())));
  Py_ssize_t index = 0;
  for (const auto& item : items) PyTuple_SetItem(tuple.get(), index++, checked(convert(item)));
  return tuple.release();
}

PyObject* pack(const Reply& reply) {
  const Owned headers(tuple_of(reply.headers, [](const auto& header) {
    const Owned name(text_of(header.first)), value(text_of(header.second));
    return PyTuple_Pack(2, name.get(), value.get());
  }));
  return checked(Py_BuildValue("iNiOy#", reply.error, text_of(reply.error_text), reply.status,
                               headers.get(), reply.body.data(), Py_ssize_t(reply.body.size())));
}

PyObject* curl_version(PyObject*) {
  const curl::VersionInfo& info = curl::version_info();
  return Py_BuildValue("sz", info.version, info.ssl_version);
}

PyObject* open_pool(PyObject* args) {
  const char *ca_file, *ca_folder;
  double stall_seconds;
  checked(PyArg_ParseTuple(args, "yyd", &ca_file, &ca_folder, &stall_seconds));
  return wrap<std::shared_ptr<ConnectionPool>, kPoolCapsule>(
      std::make_unique<std::shared_ptr<ConnectionPool>>(
          std::make_shared<ConnectionPool>(ca_file, ca_folder, stall_seconds)));
}

// For a request outside a run, which only its own thread can stop.
template <typename Work>
void interruptibly(PyObject* check, Work work) {
  const std::atomic<bool> cancelled{false};
  CallingThread calling_thread(cancelled, [check] {
    const WithGil gil;
    checked(PyErr_CheckSignals() == 0);
    Owned(checked(PyObject_CallFunction(check, nullptr)));
  });
  without_gil([&] { work(calling_thread); });
}

PyObject* request(PyObject* args) {
  PyObject *capsule, *packed_route, *check;
  unsigned long long nbytes;
  checked(PyArg_ParseTuple(args, "OO!KO", &capsule, &PyTuple_Type, &packed_route, &nbytes, &check));
  const std::shared_ptr<ConnectionPool> pool = pool_of(capsule);
  const Route route = parse_route(packed_route);
  Reply reply;
  interruptibly(check, [&](CallingThread& calling_thread) {
    const ConnectionPool::Lease connection = pool->lease();
    connection->request(route, {0, nbytes}, calling_thread);
    reply = connection->take_reply(nbytes, calling_thread);
  });
  return pack(reply);
}

PyObject* download(PyObject* args) {
  PyObject *item, *check;
  unsigned long long offset, nbytes;
  checked(PyArg_ParseTuple(args, "O!KKO", &PyTuple_Type, &item, &offset, &nbytes, &check));
  const std::shared_ptr<RemoteFile> remote = parse_remote(item);
  require(nbytes < kMaxAddress && nbytes <= remote->nbytes && offset <= remote->nbytes - nbytes,
          "a range is out of bounds");
  Owned bytes(checked(PyBytes_FromStringAndSize(nullptr, nbytes)));
  u8* const to = reinterpret_cast<u8*>(PyBytes_AsString(bytes.get()));
  const Span span{offset, offset + nbytes};
  interruptibly(check, [&](CallingThread& calling_thread) {
    Download(*remote, span, calling_thread).read(span, to);
  });
  return bytes.release();
}

}  // namespace

std::shared_ptr<RemoteFile> parse_remote(PyObject* item) {
  PyObject *pool, *route, *callback;
  unsigned long long nbytes;
  const char *validator_header, *validator;
  Py_ssize_t validator_bytes;
  checked(PyArg_ParseTuple(item, "OKsy#O!O", &pool, &nbytes, &validator_header, &validator,
                           &validator_bytes, &PyTuple_Type, &route, &callback));
  auto remote = std::make_shared<RemoteFile>();
  remote->pool = pool_of(pool);
  remote->nbytes = nbytes;
  remote->validator_header = validator_header;
  remote->validator.assign(validator, validator_bytes);
  remote->route = parse_route(route);
  remote->on_failure = [on_failure = share(callback)](const Route& failed, const Reply& reply,
                                                      const std::vector<int>& earlier) {
    const WithGil gil;
    const Owned headers(tuple_of(failed.headers, [](const std::string& line) {
      return PyUnicode_FromString(line.c_str());
    }));
    const Owned packed(pack(reply)), statuses(tuple_of(earlier, PyLong_FromLong));
    const Owned answer(checked(PyObject_CallFunction(on_failure.get(), "(sO)OO", failed.url.c_str(),
                                                     headers.get(), packed.get(), statuses.get())));
    PyObject* next;
    double delay_seconds;
    checked(PyArg_ParseTuple(answer.get(), "O!d", &PyTuple_Type, &next, &delay_seconds));
    return Retry{parse_route(next), delay_seconds};
  };
  return remote;
}

PyMethodDef remote_functions[] = {
    exported<curl_version>("curl_version"),
    exported<open_pool>("open_pool"),
    exported<request>("request"),
    exported<download>("download"),
    {},
};

}  // namespace lazyload::python
