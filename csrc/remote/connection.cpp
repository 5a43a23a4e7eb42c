#include "remote/connection.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <utility>

namespace lazyload {
namespace {

using Clock = std::chrono::steady_clock;

constexpr long kReceiveBytes = 128 * KiB;
constexpr u64 kMaxEarlyBytes = 128 * KiB, kMaxHeaderBytes = 256 * KiB;
constexpr int kWaitMilliseconds = 25;
// The kernel doubles it. Left alone, it would let each socket of a slow reader fill with many MiB.
constexpr int kSocketBytes = 512 * KiB;

std::string trimmed(const std::string& text) {
  const size_t begin = text.find_first_not_of(" \t\r\n");
  if (begin == std::string::npos) return {};
  return text.substr(begin, text.find_last_not_of(" \t\r\n") + 1 - begin);
}

std::string lowered(std::string text) {
  for (char& letter : text) letter += letter >= 'A' && letter <= 'Z' ? 'a' - 'A' : 0;
  return text;
}

// libcurl takes the chunks apart. The others are labels that uploaders put on plain objects.
bool keeps_bytes(const std::string& encoding) {
  const auto plain = {"", "identity", "chunked", "aws-chunked", "none", "binary", "utf-8"};
  return std::find(plain.begin(), plain.end(), lowered(encoding)) != plain.end();
}

}  // namespace

std::string Reply::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string() : found->second;
}

Connection::Connection(curl::CaStore& ca_store, double stall_seconds)
    : stall_(stall_seconds),
      header_list_(nullptr, api_.curl_slist_free_all),
      easy_(api_.curl_easy_init(), api_.curl_easy_cleanup),
      multi_(api_.curl_multi_init(), api_.curl_multi_cleanup) {
  if (!easy_ || !multi_) throw std::bad_alloc();
  // An older libcurl refuses the options that it does not know, and works without them.
  const auto set = [this](curl::Option option, auto value) {
    api_.curl_easy_setopt(easy_.get(), option, value);
  };
  set(curl::kNoSignal, 1L);
  set(curl::kQuickExit, 1L);  // or Ctrl-C would wait for a name server
  set(curl::kPathAsIs, 1L);
  set(curl::kSuppressConnectHeaders, 1L);
  set(curl::kHttpVersion, curl::kHttp11);  // HTTP/2 buffers many MiB for a reader that pauses
  set(curl::kBufferSize, kReceiveBytes);
  set(curl::kUserAgent, "lazyload");  // some servers refuse a client without a name
  set(curl::kErrorBuffer, error_text_);
  set(curl::kHeaderFunction, &on_header);
  set(curl::kWriteFunction, &on_body);
  set(curl::kSocketOptionFunction, &on_open);
  set(curl::kHeaderData, this);
  set(curl::kWriteData, this);
  ca_store.apply(easy_.get());
}

Connection::~Connection() { end(); }

const Reply& Connection::request(const Route& route, Span range, CallingThread& calling_thread) {
  reply_ = {};
  is_done_ = is_paused_ = has_body_ = false;
  header_bytes_ = body_bytes_ = 0;
  error_text_[0] = 0;

  std::vector<std::string> lines = route.headers;
  lines.push_back("Accept-Encoding: identity");
  if (!range.empty()) {
    lines.push_back("Range: bytes=" + std::to_string(range.begin) + "-" +
                    std::to_string(range.end - 1));
  }
  header_list_.reset();
  for (const std::string& line : lines) {
    require(line.find_first_of("\r\n") == std::string::npos, "a header has a line break");
    void* const list = api_.curl_slist_append(header_list_.get(), line.c_str());
    if (!list) throw std::bad_alloc();
    if (!header_list_) header_list_.reset(list);
  }
  require(route.url.rfind("http://", 0) == 0 || route.url.rfind("https://", 0) == 0,
          "a URL is not one of HTTP");
  void* const easy = easy_.get();
  if (api_.curl_easy_setopt(easy, curl::kUrl, route.url.c_str()) ||
      api_.curl_easy_setopt(easy, curl::kHttpHeader, header_list_.get()) ||
      api_.curl_easy_setopt(easy, range.empty() ? curl::kNoBody : curl::kHttpGet, 1L) ||
      api_.curl_multi_add_handle(multi_.get(), easy)) {
    throw curl::Error("libcurl refuses to start a request");
  }
  is_active_ = true;
  pump(calling_thread, [this] { return has_body_; });
  return reply_;
}

u64 Connection::receive(u8* to, u64 nbytes, CallingThread& calling_thread) {
  const u64 early_bytes = std::min<u64>(nbytes, early_.size() - early_taken_);
  if (to && early_bytes) std::memcpy(to, early_.data() + early_taken_, early_bytes);
  early_taken_ += early_bytes;
  if (early_bytes == nbytes) return nbytes;

  early_.clear();
  early_taken_ = 0;
  to_ = to ? to + early_bytes : nullptr;
  wanted_bytes_ = nbytes - early_bytes;
  if (std::exchange(is_paused_, false) && !is_done_) {
    if (const curl::Code code = api_.curl_easy_pause(easy_.get(), 0)) fail(code);
  }
  pump(calling_thread, [this] { return wanted_bytes_ == 0; });
  return nbytes - std::exchange(wanted_bytes_, 0);
}

Reply Connection::take_reply(u64 max_bytes, CallingThread& calling_thread) {
  std::string body(max_bytes, '\0');
  body.resize(receive(reinterpret_cast<u8*>(body.data()), max_bytes, calling_thread));
  Reply reply = reply_;
  reply.body = std::move(body);
  return reply;
}

bool Connection::end() {
  wanted_bytes_ = 0;  // a read that was cancelled has lost its buffer
  if (!std::exchange(is_active_, false)) return true;
  if (!is_done_ && has_body_) perform();  // libcurl may not have seen yet that it is done
  api_.curl_multi_remove_handle(multi_.get(), easy_.get());
  early_.clear();
  early_taken_ = 0;
  return is_done_ && !is_paused_ && !reply_.error && reply_.status < 500;
}

template <typename Done>
void Connection::pump(CallingThread& calling_thread, Done done) {
  auto deadline = Clock::now() + stall_;
  while (!done() && !is_done_) {
    const u64 before = body_bytes_;
    perform();
    if (done() || is_done_) return;
    calling_thread.check();
    if (body_bytes_ != before) {
      deadline = Clock::now() + stall_;
      continue;
    }
    if (Clock::now() > deadline) return fail(curl::kTimedOut);
    int ready = 0;
    api_.curl_multi_wait(multi_.get(), nullptr, 0, kWaitMilliseconds, &ready);
    // It does not wait without a socket, as while a name is resolved.
    if (!ready && !reply_.status) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Connection::perform() {
  int count;
  if (api_.curl_multi_perform(multi_.get(), &count)) return fail(curl::kWriteError);
  while (const curl::Message* message = api_.curl_multi_info_read(multi_.get(), &count)) {
    if (message->kind != curl::kDone) continue;
    is_done_ = true;
    if (message->result) fail(message->result);
  }
}

void Connection::fail(curl::Code code) {
  is_done_ = true;
  reply_.error = code;
  // The details of other errors may quote a URL, or a proxy's password.
  const bool has_details = code == curl::kBadCertificate && error_text_[0];
  reply_.error_text = has_details ? error_text_ : api_.curl_easy_strerror(code);
}

void Connection::note_header(const std::string& line) {
  if (line.rfind("HTTP/", 0) == 0) {  // an interim reply may have come before
    reply_.status = static_cast<int>(
        std::strtol(line.c_str() + std::min(line.find(' '), line.size()), nullptr, 10));
    reply_.headers.clear();
  } else if (const size_t colon = line.find(':'); colon != std::string::npos) {
    const std::string name = lowered(line.substr(0, colon));
    const std::string value = trimmed(line.substr(colon + 1));
    if (name != "content-encoding" && name != "transfer-encoding") {
      reply_.headers[name] = value;
    } else if (!keeps_bytes(value)) {
      reply_.headers["content-encoding"] = value;
    }
  }
}

size_t Connection::accept(const u8* data, size_t nbytes) {
  if (wanted_bytes_ == 0 && !early_.empty() && early_.size() + nbytes > kMaxEarlyBytes) {
    is_paused_ = true;
    return curl::kPause;
  }
  has_body_ = true;
  body_bytes_ += nbytes;
  const u64 taken = std::min<u64>(nbytes, wanted_bytes_);
  if (to_ && taken) to_ = static_cast<u8*>(std::memcpy(to_, data, taken)) + taken;
  wanted_bytes_ -= taken;
  early_.insert(early_.end(), data + taken, data + nbytes);
  return nbytes;
}

// No exception may pass through libcurl. A short count fails the request instead.
size_t Connection::on_header(char* data, size_t, size_t nbytes, void* self) try {
  Connection& connection = *static_cast<Connection*>(self);
  if ((connection.header_bytes_ += nbytes) > kMaxHeaderBytes) return 0;
  if (!connection.has_body_) connection.note_header({data, nbytes});
  return nbytes;
} catch (const std::bad_alloc&) {
  return 0;
}

size_t Connection::on_body(char* data, size_t, size_t nbytes, void* self) try {
  return static_cast<Connection*>(self)->accept(reinterpret_cast<u8*>(data), nbytes);
} catch (const std::bad_alloc&) {
  return 0;
}

int Connection::on_open(void*, int socket, int) {
  fcntl(socket, F_SETFD, FD_CLOEXEC);
  setsockopt(socket, SOL_SOCKET, SO_RCVBUF, &kSocketBytes, sizeof kSocketBytes);
  return 0;
}

ConnectionPool::ConnectionPool(std::string ca_file, std::string ca_folder, double stall_seconds)
    : ca_store_(std::move(ca_file), std::move(ca_folder)),
      stall_seconds_(stall_seconds),
      owner_pid_(getpid()) {}

ConnectionPool::Lease ConnectionPool::lease() {
  std::unique_ptr<Connection> connection;
  std::unique_lock<std::mutex> lock(mutex_);
  disown_if_forked();
  if (!idle_.empty()) {
    connection = std::move(idle_.back());
    idle_.pop_back();
  }
  lock.unlock();
  if (!connection) connection = std::make_unique<Connection>(ca_store_, stall_seconds_);
  return {connection.release(), [this](Connection* used) {
            const bool is_reusable = used->end();
            std::unique_ptr<Connection> owned(used);
            const std::lock_guard<std::mutex> relock(mutex_);
            if (is_reusable) idle_.push_back(std::move(owned));
          }};
}

void ConnectionPool::close_idle() {
  const std::lock_guard<std::mutex> lock(mutex_);
  disown_if_forked();
  idle_.clear();
}

// The sockets are the parent's too. Even closing a connection would write to them.
void ConnectionPool::disown_if_forked() {
  if (std::exchange(owner_pid_, getpid()) == getpid()) return;
  for (auto& connection : idle_) static_cast<void>(connection.release());
  idle_.clear();
}

}  // namespace lazyload
