// The part of libcurl's interface that is used, so that building needs none of its headers.
#pragma once

#include <cstddef>

namespace lazyload::curl {

using Code = int;
constexpr Code kOk = 0, kWriteError = 23, kTimedOut = 28, kBadCertificate = 60,
               kBadAuthorities = 77;

constexpr long kGlobalDefault = 3, kHttp11 = 2;
constexpr size_t kPause = 0x10000001, kErrorBytes = 256;
constexpr int kDone = 1;
constexpr int kAgeWithAuthorities = 6;

enum Option : int {
  kNoBody = 44,
  kHttpGet = 80,
  kHttpVersion = 84,
  kBufferSize = 98,
  kNoSignal = 99,
  kPathAsIs = 234,
  kSuppressConnectHeaders = 265,
  kQuickExit = 322,
  kWriteData = 10001,
  kUrl = 10002,
  kErrorBuffer = 10010,
  kUserAgent = 10018,
  kHttpHeader = 10023,
  kHeaderData = 10029,
  kCaInfo = 10065,
  kCaPath = 10097,
  kSslContextData = 10109,
  kWriteFunction = 20011,
  kHeaderFunction = 20079,
  kSslContextFunction = 20108,
  kSocketOptionFunction = 20148,
};

struct Message {
  int kind;
  void* easy;
  union {
    void* whatever;
    Code result;
  };
};

struct VersionInfo {
  int age;
  const char* version;
  const void* unused_before_ssl[3];
  const char* ssl_version;
  const void* unused_before_authorities[13];
  const char* ca_file;  // from kAgeWithAuthorities on
  const char* ca_folder;
};

#define LAZYLOAD_CURL_FUNCTIONS(X)                                  \
  X(Code, curl_global_init, (long))                                 \
  X(const VersionInfo*, curl_version_info, (int))                   \
  X(void*, curl_easy_init, ())                                      \
  X(void, curl_easy_cleanup, (void*))                               \
  X(Code, curl_easy_setopt, (void*, Option, ...))                   \
  X(Code, curl_easy_pause, (void*, int))                            \
  X(const char*, curl_easy_strerror, (Code))                        \
  X(void*, curl_slist_append, (void*, const char*))                 \
  X(void, curl_slist_free_all, (void*))                             \
  X(void*, curl_multi_init, ())                                     \
  X(Code, curl_multi_cleanup, (void*))                              \
  X(Code, curl_multi_add_handle, (void*, void*))                    \
  X(Code, curl_multi_remove_handle, (void*, void*))                 \
  X(Code, curl_multi_perform, (void*, int*))                        \
  X(Code, curl_multi_wait, (void*, void*, unsigned int, int, int*)) \
  X(const Message*, curl_multi_info_read, (void*, int*))

}  // namespace lazyload::curl
