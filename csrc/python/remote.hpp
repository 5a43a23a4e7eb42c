#pragma once

#include "python/binding.hpp"
#include "remote/download.hpp"

namespace lazyload::python {

// From the tuple that `download` takes in lazyload/_native.pyi.
std::shared_ptr<RemoteFile> parse_remote(PyObject* item);

}  // namespace lazyload::python
