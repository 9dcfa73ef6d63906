#pragma once

#include "program/graph_segments.h"
#include "runtime/host.h"
#include "runtime/slabs.h"
#include "support/choice.h"

namespace hotpass::runtime {

/// The state of one run of a program: its sizes, its buffers, and the GPU that it is on.
class Frame {
public:
  /// If it `keeps`, the buffers that are only saved for backward stay bare.
  Frame(const Program& program, Host& host, bool keeps = false);
  ~Frame() { leave(); }
  Frame(const Frame&) = delete;
  Frame& operator=(const Frame&) = delete;

  int64_t size(SizeSlot slot) const { return sizes_[slot]; }
  const int64_t* sizes(SizeSlot first) const { return sizes_.data() + first; }
  const std::vector<int64_t>& sizes() const { return sizes_; }
  int64_t evaluate(Expr e) const { return program_.sizes.evaluate(e, sizes_); }

  void* data(int buffer) const { return slots_[buffer].data; }
  /// Null for a view that names no buffer.
  void* data(const View& view) const;

  /// Takes values from outside. One that generated code will address is checked, and is copied if
  /// its strides are not the expected ones. `source` names where they come from, for errors.
  void receive(const Arrivals& arrivals, std::vector<Item> items, std::string_view source);
  /// The two halves of `receive`. Only the second needs a value to have its memory.
  void bind(const Arrivals& arrivals, std::vector<Item> items, std::string_view source);
  void place(const Arrival& arrival, std::string_view source);
  /// Brings the writes into such copies to the inputs that they stand for.
  void write_back();
  /// Holds memory for a buffer until `allocate`, if there is room and its size is known yet.
  void reserve(const Allocation& allocation);
  void allocate(const Allocation& allocation);
  void allocate(const GraphSegment::Block& block, Device device);
  void release(int buffer) { slots_[buffer] = {}; }

  /// The value that torch or the user gets for `view`.
  Item item(const View& view) const;
  /// Null if the view's buffer is a tensor.
  Bare bare(const View& view) const;
  /// A tensor over the view's memory that does not keep it alive.
  Tensor borrow(const View& view) const;
  /// A tensor like `view` with memory of its own. Throws what torch does if there is no room.
  Tensor empty(const View& view) const;
  /// Calls an operator through Python. Integers in `arguments` must be constants.
  std::vector<Item> call(const std::string& name, const std::vector<Argument>& arguments,
                         const std::vector<Item>& operands = {}) const;
  Argument list(SizeSlot first, int count) const;
  /// A `Choose` for one device, whose record is the cache on disk.
  int64_t choose(Device device, const std::string& question, const Race& race);
  /// `torch.backends.cudnn` as a number, as it was when this run first asked.
  int64_t cudnn_settings();

  /// Makes `device` current until `leave`, and gives torch's current stream on it.
  cuda::Stream use(Device device);
  /// Gives the thread its own current GPU back.
  void leave();
  /// Sends what follows on the current GPU to another stream.
  void divert(cuda::Stream stream) { stream_ = stream; }
  /// Scratch memory, valid until the next request.
  void* scratch(size_t bytes, Device device);
  size_t scratch_bytes() const { return scratch_bytes_; }
  /// Grows whenever an action turns to torch, for scratch memory or to work on a buffer.
  size_t requests() const { return requests_; }

private:
  struct Slot {
    Item item;
    void* data = nullptr;
    std::unique_ptr<void, void (*)(void*)> bare{nullptr, nullptr};
    std::shared_ptr<Slot> block; ///< That `data` is cut from.
  };

  struct RestridedInput {
    Tensor input, copy;
  };

  void hold(int buffer, Tensor tensor);
  Tensor empty(DType dtype, Device device, int rank, const int64_t* sizes,
               const int64_t* strides) const;
  Tensor window(const Tensor& base, const View& view, int64_t offset) const;
  Tensor flat(DType dtype, int64_t length, Device device) const;
  Tensor copy_of(const BareTensor& bare) const;
  bool fits(const BareTensor& bare, const View& view) const;
  bool stays_bare(Allocation::Owner owner) const {
    return owner == Allocation::runtime || (owner == Allocation::kept && keeps_);
  }
  bool acquire(Slot& slot, Device device, size_t bytes);
  /// Like `acquire`, but throws what torch does if there is no room.
  void fill(Slot& slot, Device device, size_t bytes);

  const Program& program_;
  Host& host_;
  bool keeps_;
  std::shared_ptr<std::vector<int64_t>> table_; ///< Bare tensors share it.
  std::vector<int64_t>& sizes_;
  std::vector<Slot> slots_; ///< One for each buffer, and a last one for scratch memory.
  std::vector<RestridedInput> restrided_inputs_;
  std::map<std::pair<int, std::string>, int64_t> choices_; ///< Those that this run has asked for.
  std::optional<int64_t> cudnn_settings_;
  Slabs slabs_;
  size_t scratch_bytes_ = 0;
  Device scratch_device_;
  mutable size_t requests_ = 0;
  Handle guard_ = nullptr;
  Device device_;
  cuda::Stream stream_ = nullptr;
};

} // namespace hotpass::runtime
