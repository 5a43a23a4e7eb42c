#include "remote/curl.hpp"

#include <dlfcn.h>

#include <cstring>
#include <mutex>

namespace lazyload::curl {
namespace {

// From OpenSSL's headers. The flags are those that libcurl gives its own store.
constexpr int kSetVerifyStore = 106;
constexpr unsigned long kTrustedFirst = 0x8000, kPartialChain = 0x80000;

template <typename Function>
bool look_up(void* library, const char* name, Function& function) {
  return (function = reinterpret_cast<Function>(dlsym(library, name)));
}

Table load_table() {
  Table table;
  table.library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);  // never closed: others share it
  if (!table.library) throw Error(dlerror());
#define LAZYLOAD_LOOK_UP_CURL(result, name, parameters) \
  if (!look_up(table.library, #name, table.name)) throw Error("libcurl.so.4 lacks " #name);
  LAZYLOAD_CURL_FUNCTIONS(LAZYLOAD_LOOK_UP_CURL)
  if (table.curl_global_init(kGlobalDefault) != kOk) throw Error("libcurl.so.4 fails to start");
  return table;
}

const char* or_null(const std::string& text) { return text.empty() ? nullptr : text.c_str(); }

}  // namespace

const Table& api() {
  static const Table table = load_table();
  return table;
}

const VersionInfo& version_info() { return *api().curl_version_info(kAgeWithAuthorities); }

// The functions are those of the very OpenSSL that libcurl links.
struct CaStore::Shared {
  void* (*create)();
  void (*destroy)(void*);
  int (*load)(void*, const char*, const char*);
  int (*set_flags)(void*, unsigned long);
  long (*control)(void*, int, long, void*);
  std::once_flag once;
  void* store = nullptr;
};

CaStore::CaStore(std::string file, std::string folder)
    : file_(std::move(file)), folder_(std::move(folder)) {
  const VersionInfo& info = version_info();
  if (file_.empty() && folder_.empty()) {
    if (info.age < kAgeWithAuthorities || !(info.ca_file || info.ca_folder)) return;
    file_ = info.ca_file ? info.ca_file : "";
    folder_ = info.ca_folder ? info.ca_folder : "";
  }
  auto shared = std::make_unique<Shared>();
  void* const library = api().library;
  if (info.ssl_version && std::strncmp(info.ssl_version, "OpenSSL/", 8) == 0 &&
      look_up(library, "X509_STORE_new", shared->create) &&
      look_up(library, "X509_STORE_free", shared->destroy) &&
      look_up(library, "X509_STORE_load_locations", shared->load) &&
      look_up(library, "X509_STORE_set_flags", shared->set_flags) &&
      look_up(library, "SSL_CTX_ctrl", shared->control)) {
    shared_ = std::move(shared);
  }
}

CaStore::~CaStore() {
  if (shared_ && shared_->store) shared_->destroy(shared_->store);
}

void CaStore::apply(void* easy) {
  if (file_.empty() && folder_.empty()) return;
  const auto set = api().curl_easy_setopt;
  const bool is_shared = shared_ && set(easy, kSslContextData, this) == kOk &&
                         set(easy, kSslContextFunction, &CaStore::on_context) == kOk;
  set(easy, kCaInfo, is_shared ? nullptr : or_null(file_));
  set(easy, kCaPath, is_shared ? nullptr : or_null(folder_));
}

Code CaStore::on_context(void*, void* context, void* self) {
  const CaStore& ca_store = *static_cast<CaStore*>(self);
  Shared& shared = *ca_store.shared_;
  std::call_once(shared.once, [&] {
    void* const store = shared.create();
    if (store && shared.load(store, or_null(ca_store.file_), or_null(ca_store.folder_)) == 1 &&
        shared.set_flags(store, kTrustedFirst | kPartialChain) == 1) {
      shared.store = store;
    } else {
      shared.destroy(store);
    }
  });
  const bool is_set =
      shared.store && shared.control(context, kSetVerifyStore, 1, shared.store) == 1;
  return is_set ? kOk : kBadAuthorities;
}

}  // namespace lazyload::curl
