// Compiles only if driver_api.hpp agrees with the toolkit's header.
#include <cuda.h>

#include <type_traits>

#include "driver_api.hpp"

namespace ours = lazyload::cuda;
using namespace ours;  // the table of functions names its types unqualified

// Their type for each of ours.
template <typename T>
struct Theirs {
  using type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
#define SAME(their, our) \
  template <>            \
  struct Theirs<their> { \
    using type = our;    \
  };
SAME(CUcontext, ours::ContextHandle)
SAME(CUcontext*, ours::ContextHandle*)
SAME(CUevent, ours::EventHandle)
SAME(CUevent*, ours::EventHandle*)
SAME(CUstream, ours::StreamHandle)
SAME(CUuuid*, ours::Uuid*)
SAME(const CUDA_MEMCPY2D*, const ours::Memcpy2D*)
template <typename R, typename... A>
struct Theirs<R(A...)> {
  using type = typename Theirs<R>::type(typename Theirs<A>::type...);
};

#define STRING(name) #name
#define EXPANDED(name) STRING(name)
constexpr bool equal(const char* a, const char* b) {
  return *a == *b && (!*a || equal(a + 1, b + 1));
}

// The header renames a function whose bare name is an older ABI. The driver looks for
// cuDeviceGetUuid_v2 itself, since CUDA 11.0 lacks it.
#define CHECK(name, parameters)                                                         \
  static_assert(std::is_same_v<Theirs<decltype(name)>::type, ours::Result parameters>); \
  static_assert(equal(#name, EXPANDED(name)) || equal(#name, "cuDeviceGetUuid"));
LAZYLOAD_DRIVER_FUNCTIONS(CHECK)

#define FIELD(name) static_assert(offsetof(CUDA_MEMCPY2D, name) == offsetof(ours::Memcpy2D, name))
FIELD(srcMemoryType);
FIELD(srcHost);
FIELD(srcDevice);
FIELD(srcPitch);
FIELD(dstMemoryType);
FIELD(dstHost);
FIELD(dstDevice);
FIELD(dstPitch);
FIELD(WidthInBytes);
FIELD(Height);
static_assert(sizeof(CUDA_MEMCPY2D) == sizeof(ours::Memcpy2D));
static_assert(sizeof(CUuuid) == sizeof(ours::Uuid));
static_assert(ours::kSuccess == CUDA_SUCCESS);
static_assert(ours::kInvalidValue == CUDA_ERROR_INVALID_VALUE);
static_assert(ours::kRegisterPortable == CU_MEMHOSTREGISTER_PORTABLE);
static_assert(ours::kEventBlockingSync == CU_EVENT_BLOCKING_SYNC);
static_assert(ours::kEventDisableTiming == CU_EVENT_DISABLE_TIMING);
static_assert(ours::kMemoryTypeHost == CU_MEMORYTYPE_HOST);
static_assert(ours::kMemoryTypeDevice == CU_MEMORYTYPE_DEVICE);
static_assert(ours::kAttributeMaxPitch == CU_DEVICE_ATTRIBUTE_MAX_PITCH);
static_assert(ours::kAttributeKernelTimeout == CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT);
