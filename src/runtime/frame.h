#pragma once

#include <utility>

#include "program/phases.h"
#include "runtime/host.h"
#include "runtime/library_settings.h"
#include "support/choice.h"

namespace hotpass::runtime {

/// The state of one run of a program: its sizes, its buffers, and the GPU that it is on.
class Frame {
public:
  Frame(const Program& program, Host& host);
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
  /// Between the two, for a value that gives no size.
  void replace(const Arrival& arrival, Item item) {
    slots_[arrival.view.buffer] = {std::move(item)};
  }
  /// Brings the writes into such copies to the inputs that they stand for.
  void write_back();
  /// Copies a tensor from `source` to where `view` is.
  void assign(const View& view, const Item& item, std::string_view source) const;
  /// Gives their memory to the buffers that a segment uses first.
  void allocate(const Phase& phase, const ArenaPlan& plan, const ArenaPlan::Segment& segment);
  /// Makes the buffer a tensor of its own.
  void allocate(const Allocation& allocation);
  void release(int buffer) { slots_[buffer] = {}; }

  /// The value that torch or the user gets for `view`.
  Item item(const View& view) const;
  /// Null if the view's buffer is a tensor.
  Bare bare(const View& view) const;
  /// A tensor over the view's memory that does not keep it alive.
  Tensor borrow(const View& view) const;
  /// The same, for a caller that knows which stream torch will use.
  Tensor tensor_over(const View& view) const;
  /// A tensor like `view` with memory of its own. Throws what torch does if there is no room.
  Tensor empty(const View& view) const;
  /// Calls an operator through Python.
  std::vector<Item> call(const std::string& name, const std::vector<Argument>& arguments,
                         const std::vector<Item>& operands = {}) const;
  Argument list(SizeSlot first, int count) const;
  /// A `Choose` for one device, whose record is the cache on disk.
  int64_t choose(Device device, const std::string& question, const Race& race);
  /// As they were when this run first asked.
  LibrarySettings library_settings();

  /// Makes `device` current until `leave`, and gives torch's current stream on it.
  cuda::Stream use(Device device);
  /// Gives the thread its own current GPU back.
  void leave();
  /// Sends what follows on the current GPU to a stream that is being captured, or with null no
  /// more. Meanwhile, work that would go to torch, and so run at once, throws.
  void divert(cuda::Stream stream) { capture_ = stream; }
  /// Scratch memory, valid until the next request.
  void* scratch(size_t bytes, Device device);
  bool is_scratch(const void* address) const;
  /// The largest request for scratch memory since the last call.
  size_t take_scratch_need() { return std::exchange(scratch_need_, 0); }
  /// Counts the calls of `borrow`, with which an action hands its work to torch.
  size_t borrowings() const { return borrowings_; }

private:
  /// Memory that no tensor owns. It is returned along with its last reference.
  using Page = std::shared_ptr<void>;
  struct Slot {
    Item item;
    void* data = nullptr;
    Page page; ///< In which `data` lies.
  };

  struct RestridedInput {
    Tensor input, copy;
  };

  void hold(int buffer, Tensor tensor);
  Tensor empty(DType dtype, Device device, int rank, const int64_t* sizes,
               const int64_t* strides) const;
  Tensor window(const Tensor& base, const View& view, int64_t offset) const;
  Tensor copy_of(const BareTensor& bare) const;
  bool fits(const BareTensor& bare, const View& view) const;
  /// Throws what torch does if there is no room.
  Page acquire(Device device, int64_t bytes);

  const Program& program_;
  Host& host_;
  std::shared_ptr<std::vector<int64_t>> table_; ///< Bare tensors share it.
  std::vector<int64_t>& sizes_;
  std::vector<Slot> slots_; ///< One for each buffer, and a last one for scratch memory.
  std::vector<RestridedInput> restrided_inputs_;
  std::map<std::pair<int, std::string>, int64_t> choices_; ///< Those that this run has asked for.
  std::optional<LibrarySettings> settings_;
  std::vector<std::weak_ptr<void>> pages_; ///< Of the current phase.
  size_t scratch_bytes_ = 0, scratch_need_ = 0;
  Device scratch_device_;
  mutable size_t borrowings_ = 0;
  Handle guard_ = nullptr;
  Device device_;
  cuda::Stream stream_ = nullptr, capture_ = nullptr;
};

} // namespace hotpass::runtime
