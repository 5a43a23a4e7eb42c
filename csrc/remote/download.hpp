// A range of one version of a remote file, whatever happens to the requests for it.
#pragma once

#include "remote/connection.hpp"

namespace lazyload {

struct Retry {
  Route route;
  double delay_seconds;
};

// A file as it was when its index was read.
struct RemoteFile {
  std::shared_ptr<ConnectionPool> pool;
  u64 nbytes;
  std::string validator_header, validator;  // an ETag or a date that every reply must have
  // What to do about a failed request, given the statuses of those that failed just before it.
  // It ends the call by throwing.
  std::function<Retry(const Route&, const Reply&, const std::vector<int>& earlier)> on_failure;

  std::mutex mutex;
  Route route;  // from the latest Retry
};

class Download {
 public:
  Download(RemoteFile& remote, Span span, CallingThread& calling_thread)
      : remote_(remote), rest_(span), calling_thread_(calling_thread) {}

  const RemoteFile& remote() const { return remote_; }
  Span rest() const { return rest_; }
  // `part` lies in `rest()`. What comes before it is dropped.
  void read(Span part, u8* to);

 private:
  void open();
  // Where the reply's body ends, if it begins with the next byte of this version. Otherwise 0.
  u64 end_of(const Reply& reply) const;
  void recover();

  RemoteFile& remote_;
  Span rest_;
  CallingThread& calling_thread_;
  Route route_;
  ConnectionPool::Lease connection_;
  u64 body_end_ = 0;
  std::vector<int> failures_;
};

}  // namespace lazyload
