// HTTP requests, whose bodies are pulled as a file is read. It follows no redirect and tries once.
#pragma once

#include <map>

#include "calling_thread.hpp"
#include "remote/curl.hpp"

namespace lazyload {

// Both may hold secrets.
struct Route {
  std::string url;
  std::vector<std::string> headers;  // "Name: value"
};

struct Reply {
  int error = 0;  // libcurl's
  std::string error_text;
  int status = 0;
  // By names in lower case. "content-encoding" is there only if the body is not the file's bytes.
  std::map<std::string, std::string> headers;
  std::string body;

  std::string header(const std::string& name) const;
};

class Connection {
 public:
  Connection(curl::CaStore& ca_store, double stall_seconds);
  ~Connection();
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  // Returns once the headers have come, or the request has failed. An empty `range` is a HEAD.
  const Reply& request(const Route& route, Span range, CallingThread& calling_thread);
  // Gives fewer bytes where the body ends or fails. With no `to`, they are dropped.
  u64 receive(u8* to, u64 nbytes, CallingThread& calling_thread);
  // The reply, with up to `max_bytes` of what is left of its body.
  Reply take_reply(u64 max_bytes, CallingThread& calling_thread);
  // Whether another request may follow. One that was cut short can leave bytes inside libcurl.
  bool end();

 private:
  static size_t on_header(char* data, size_t, size_t nbytes, void* self);
  static size_t on_body(char* data, size_t, size_t nbytes, void* self);
  static int on_open(void*, int socket, int purpose);
  void note_header(const std::string& line);
  size_t accept(const u8* data, size_t nbytes);
  template <typename Done>
  void pump(CallingThread& calling_thread, Done done);
  void perform();
  void fail(curl::Code code);

  const curl::Table& api_ = curl::api();
  const std::chrono::duration<double> stall_;
  char error_text_[curl::kErrorBytes];
  using Handle = std::unique_ptr<void, std::function<void(void*)>>;
  Handle header_list_, easy_, multi_;  // they die in reverse
  bool is_active_ = false, is_done_ = false, is_paused_ = false, has_body_ = false;
  Reply reply_;
  u64 header_bytes_ = 0, body_bytes_ = 0;
  u8* to_ = nullptr;
  u64 wanted_bytes_ = 0;
  std::vector<u8> early_;  // what came before it was asked for
  size_t early_taken_ = 0;
};

// Keeps connections open between requests, for any thread to use.
class ConnectionPool {
 public:
  using Lease = std::unique_ptr<Connection, std::function<void(Connection*)>>;

  ConnectionPool(std::string ca_file, std::string ca_folder, double stall_seconds);
  ~ConnectionPool() { close_idle(); }

  Lease lease();
  void close_idle();

 private:
  void disown_if_forked();

  curl::CaStore ca_store_;
  const double stall_seconds_;
  int owner_pid_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Connection>> idle_;
};

}  // namespace lazyload
