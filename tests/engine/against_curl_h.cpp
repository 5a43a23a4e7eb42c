// Compiles only if csrc/remote/curl_api.hpp agrees with libcurl's own headers.
#if __has_include(<curl/curl.h>)
#include <curl/curl.h>

#include "remote/curl_api.hpp"

using namespace lazyload::curl;

#define SAME(ours, theirs) static_assert(static_cast<long>(ours) == static_cast<long>(theirs))

SAME(kOk, CURLE_OK);
SAME(kWriteError, CURLE_WRITE_ERROR);
SAME(kTimedOut, CURLE_OPERATION_TIMEDOUT);
SAME(kBadCertificate, CURLE_PEER_FAILED_VERIFICATION);
SAME(kBadAuthorities, CURLE_SSL_CACERT_BADFILE);
SAME(kGlobalDefault, CURL_GLOBAL_DEFAULT);
SAME(kHttp11, CURL_HTTP_VERSION_1_1);
SAME(kPause, CURL_WRITEFUNC_PAUSE);
SAME(kErrorBytes, CURL_ERROR_SIZE);
SAME(kDone, CURLMSG_DONE);
SAME(kAgeWithAuthorities, CURLVERSION_SEVENTH);

SAME(kNoBody, CURLOPT_NOBODY);
SAME(kHttpGet, CURLOPT_HTTPGET);
SAME(kHttpVersion, CURLOPT_HTTP_VERSION);
SAME(kBufferSize, CURLOPT_BUFFERSIZE);
SAME(kNoSignal, CURLOPT_NOSIGNAL);
SAME(kPathAsIs, CURLOPT_PATH_AS_IS);
SAME(kSuppressConnectHeaders, CURLOPT_SUPPRESS_CONNECT_HEADERS);
#if LIBCURL_VERSION_NUM >= 0x075700
SAME(kQuickExit, CURLOPT_QUICK_EXIT);
#endif
SAME(kWriteData, CURLOPT_WRITEDATA);
SAME(kUrl, CURLOPT_URL);
SAME(kErrorBuffer, CURLOPT_ERRORBUFFER);
SAME(kUserAgent, CURLOPT_USERAGENT);
SAME(kHttpHeader, CURLOPT_HTTPHEADER);
SAME(kHeaderData, CURLOPT_HEADERDATA);
SAME(kCaInfo, CURLOPT_CAINFO);
SAME(kCaPath, CURLOPT_CAPATH);
SAME(kSslContextData, CURLOPT_SSL_CTX_DATA);
SAME(kWriteFunction, CURLOPT_WRITEFUNCTION);
SAME(kHeaderFunction, CURLOPT_HEADERFUNCTION);
SAME(kSslContextFunction, CURLOPT_SSL_CTX_FUNCTION);
SAME(kSocketOptionFunction, CURLOPT_SOCKOPTFUNCTION);

SAME(offsetof(Message, result), offsetof(CURLMsg, data));
SAME(offsetof(VersionInfo, version), offsetof(curl_version_info_data, version));
SAME(offsetof(VersionInfo, ssl_version), offsetof(curl_version_info_data, ssl_version));
SAME(offsetof(VersionInfo, ca_file), offsetof(curl_version_info_data, cainfo));
SAME(offsetof(VersionInfo, ca_folder), offsetof(curl_version_info_data, capath));
#endif
