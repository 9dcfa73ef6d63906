#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// The CUDA driver, opened on first use. Every function here may be called from any thread.
namespace hotpass::cuda {

using Stream = void*;

/// Makes the device's primary context, which torch uses too, current on this thread. Cheap when it
/// already is.
void make_current(int device);

struct Dim {
  unsigned x = 1, y = 1, z = 1;
  bool operator==(const Dim&) const = default;
};

/// Device code. It is never unloaded, since a queued kernel or a captured graph may still need it.
class Module {
public:
  /// `image` is a cubin or PTX. The thread's current context is left as it was.
  Module(int device, std::string_view image);

  /// A kernel for `launch`. It may ask for all the shared memory that the device gives a block.
  void* function(const std::string& name) const;

private:
  int device_;
  void* handle_ = nullptr;
};

/// A kernel with its arguments. Each takes one word, or its low half, but the first may take more.
struct KernelCall {
  void* function = nullptr;
  Dim grid, block;
  std::vector<void*> words;
  size_t first_words = 1;
  unsigned shared_bytes = 0;
  bool is_dependent_launch = false;
  bool operator==(const KernelCall&) const = default;
};

/// For a kernel that may start before the previous one on the stream has ended, and so must run
/// `griddepcontrol.wait` before it touches global memory. Needs capability 90.
template <class Parameters>
KernelCall dependent_call(void* function, Dim grid, unsigned threads, unsigned shared_bytes,
                          const Parameters& parameters) {
  static_assert(sizeof parameters % sizeof(void*) == 0);
  constexpr size_t kWords = sizeof parameters / sizeof(void*);
  KernelCall call{function, grid,         {threads}, std::vector<void*>(kWords),
                  kWords,   shared_bytes, true};
  std::memcpy(static_cast<void*>(call.words.data()), &parameters, sizeof parameters);
  return call;
}

/// The address of each argument. Valid until the thread's next call.
void** arguments_of(const KernelCall& call);

/// The function's device must be current.
void launch(const KernelCall& call, Stream stream);

/// Queues a write of zeros to `count` times 4 bytes of the current device's memory.
void clear_words(void* first, size_t count, Stream stream);

/// Host memory that any device can copy to while the host goes on. It is never freed.
void* pinned_memory(size_t bytes);
void copy_to_host(void* pinned, const void* from, size_t bytes, Stream stream);

/// Whether work sent to `stream` is being recorded into a graph instead of run.
bool is_capturing(Stream stream);

/// The stream on which to capture work that will be replayed on `stream`, of the current device.
/// The default stream cannot be captured, and no other thread's work may end up in a graph.
Stream capture_stream_for(Stream stream);

/// A CUDA graph on the current device, made of what is sent to `stream` until `finish`. Until then,
/// waiting for the whole device fails in every thread.
class CudaGraph {
public:
  using Node = void*;

  explicit CudaGraph(Stream stream);
  ~CudaGraph();
  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;

  /// How many nodes have been captured so far.
  size_t size() const;
  /// Of the kernel that has just been launched.
  Node last_node() const;
  void finish();

  /// Changes later replays, and not those that are queued.
  void update(Node node, const KernelCall& call);
  void replay(Stream stream);

private:
  std::optional<Stream> stream_; ///< While it is being captured.
  void* graph_ = nullptr;
  void* executable_ = nullptr;
};

/// A point in a stream of the current device.
class Event {
public:
  Event();
  ~Event();
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  void record(Stream stream);
  /// Both wait until the stream has reached this event.
  void wait() const;
  float milliseconds_since(const Event& earlier) const;

private:
  void* handle_ = nullptr;
};

/// A TMA descriptor. Kernels take it by value.
struct alignas(64) TensorMap {
  std::array<uint64_t, 16> opaque;
};

/// A tensor of 16-bit values, innermost dimension first, that TMA copies to and from shared memory
/// in boxes of `box_rows` rows of 64 values, with the 128-byte swizzle. Beyond `sizes`, loads give
/// zeros and stores are dropped.
struct TiledTensor {
  void* data;
  std::array<int64_t, 4> sizes;
  std::array<int64_t, 3> byte_strides;
  int64_t box_rows;
};

TensorMap map_tensor(const TiledTensor& tensor);

} // namespace hotpass::cuda
