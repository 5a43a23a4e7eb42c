// libcurl, which is opened on first use.
#pragma once

#include <memory>

#include "remote/curl_api.hpp"
#include "span.hpp"

namespace lazyload::curl {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Table {
  void* library;
#define LAZYLOAD_DECLARE_CURL(result, name, parameters) result(*name) parameters;
  LAZYLOAD_CURL_FUNCTIONS(LAZYLOAD_DECLARE_CURL)
};

const Table& api();
const VersionInfo& version_info();

// The certificate authorities that a server must answer to. Without a file or a folder they are
// libcurl's own.
//
// libcurl parses them anew for each connection, which costs more time and memory than all else
// that a connection does. Where it runs on OpenSSL, they are parsed once and shared instead.
class CaStore {
 public:
  CaStore(std::string file, std::string folder);
  ~CaStore();
  CaStore(const CaStore&) = delete;
  CaStore& operator=(const CaStore&) = delete;

  // This object must outlive the handle.
  void apply(void* easy);

 private:
  struct Shared;
  static Code on_context(void* easy, void* context, void* self);

  std::string file_, folder_;
  std::unique_ptr<Shared> shared_;
};

}  // namespace lazyload::curl
