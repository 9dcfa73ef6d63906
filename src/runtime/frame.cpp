#include "runtime/frame.h"

#include <utility>

#include "runtime/cpu_pool.h"

namespace hotpass::runtime {

Frame::Frame(const Program& program, Host& host)
    : program_(program), host_(host),
      table_(std::make_shared<std::vector<int64_t>>(program.sizes.start_run())), sizes_(*table_),
      slots_(program.buffer_count + 1) {}

void Frame::leave() {
  if (guard_ != nullptr) cuda_abi().delete_cuda_guard(guard_);
  guard_ = nullptr;
  device_ = {};
}

void* Frame::data(const View& view) const {
  return view.buffer < 0
             ? nullptr
             : static_cast<char*>(data(view.buffer)) + size(view.offset) * size_of(view.dtype);
}

void Frame::hold(int buffer, Tensor tensor) {
  slots_[buffer].data = data_of(tensor);
  slots_[buffer].item = std::move(tensor);
}

void Frame::receive(const Arrivals& arrivals, std::vector<Item> items, std::string_view source) {
  bind(arrivals, std::move(items), source);
  for (const Arrival& arrival : arrivals.values) place(arrival, source);
}

void Frame::bind(const Arrivals& arrivals, std::vector<Item> items, std::string_view source) {
  HOTPASS_CHECK(items.size() >= arrivals.values.size(), "expected ", arrivals.values.size(),
                " values from ", source, " but got ", items.size());
  for (size_t k = 0; k < arrivals.values.size(); ++k) {
    const Arrival& arrival = arrivals.values[k];
    Item& item = slots_[arrival.view.buffer].item = std::move(items[k]);
    for (const Arrival::Binding& binding : arrival.bindings) {
      if (binding.source == Arrival::Binding::value) {
        if (const auto* truth = std::get_if<bool>(&item)) item = int64_t{*truth};
        HOTPASS_CHECK(std::holds_alternative<int64_t>(item), "value ", k, " from ", source,
                      " is not an integer");
        sizes_[binding.slot] = std::get<int64_t>(item);
        continue;
      }
      bool is_size = binding.source == Arrival::Binding::size;
      std::span<const int64_t> axes;
      if (const auto* bare = std::get_if<Bare>(&item)) {
        axes = is_size ? (*bare)->sizes : (*bare)->strides;
      } else if (const auto* tensor = std::get_if<Tensor>(&item)) {
        axes = is_size ? sizes_of(*tensor) : strides_of(*tensor);
      }
      HOTPASS_CHECK(binding.axis < std::ssize(axes), "value ", k, " from ", source, " has no axis ",
                    binding.axis);
      sizes_[binding.slot] = axes[binding.axis];
    }
  }
  if (arrivals.epoch) program_.sizes.evaluate_epoch(*arrivals.epoch, sizes_);
}

void Frame::place(const Arrival& arrival, std::string_view source) {
  const View& view = arrival.view;
  Item& item = slots_[view.buffer].item;
  if (const auto* bare = std::get_if<Bare>(&item)) {
    slots_[view.buffer].data = (*bare)->data;
    if (!arrival.is_tensor && (!arrival.is_addressed || fits(**bare, view))) return;
    item = copy_of(**bare);
  }
  if (!arrival.is_addressed) return;
  if (const auto* whole = std::get_if<int64_t>(&item); whole != nullptr && view.kind == Type::real)
    item = static_cast<double>(*whole);
  if (const auto* real = std::get_if<double>(&item)) {
    Handle handle = nullptr;
    check(abi().scalar_to_tensor_float64(*real, &handle), "make a tensor of a number");
    item = Tensor(handle);
  }
  std::span<const int64_t> wanted(sizes(view.sizes), view.rank);
  auto expected = [&] {
    return str("a ", view.dtype, " tensor of sizes [", join(wanted), "] on ", view.device, " from ",
               source);
  };
  HOTPASS_CHECK(std::holds_alternative<Tensor>(item), "expected ", expected());
  Tensor tensor = std::get<Tensor>(std::move(item));

  int32_t dtype = 0;
  int32_t layout = 0;
  int32_t device_type = 0;
  int32_t device_index = 0;
  check(abi().get_dtype(tensor.get(), &dtype) | abi().get_layout(tensor.get(), &layout) |
            abi().get_device_type(tensor.get(), &device_type) |
            abi().get_device_index(tensor.get(), &device_index),
        "describe a tensor");
  HOTPASS_CHECK(layout == abi().strided, "expected ", expected(), " but it is not dense");
  std::span<const int64_t> actual = sizes_of(tensor);
  HOTPASS_CHECK(std::equal(wanted.begin(), wanted.end(), actual.begin(), actual.end()), "expected ",
                expected(), " but its sizes are [", join(actual), ']');
  bool fits = dtype == abi().code(view.dtype) && device_type == abi().code(view.device) &&
              (!view.device.is_cuda() || device_index == view.device.cuda);
  bool is_empty = std::find(wanted.begin(), wanted.end(), 0) != wanted.end();
  std::span<const int64_t> strides = strides_of(tensor);
  for (int k = 0; k < view.rank && !is_empty; ++k)
    fits &= wanted[k] == 1 || strides[k] == size(view.strides + k);
  if (!fits) {
    Tensor copy = empty(view);
    check(abi().copy(copy.get(), tensor.get(), 0), "copy a tensor");
    if (arrival.is_assigned) restrided_inputs_.push_back({std::move(tensor), share(copy)});
    tensor = std::move(copy);
  }
  int64_t storage_bytes = 0;
  check(abi().get_storage_size(tensor.get(), &storage_bytes), "describe a tensor");
  hold(view.buffer, std::move(tensor));
  HOTPASS_CHECK(is_empty || (storage_bytes > 0 && data(view.buffer) != nullptr), "expected ",
                expected(), " but its memory has been freed");
}

bool Frame::fits(const BareTensor& bare, const View& view) const {
  return bare.dtype == view.dtype && bare.device == view.device &&
         std::ranges::equal(bare.sizes, std::span(sizes(view.sizes), view.rank)) &&
         std::ranges::equal(bare.strides, std::span(sizes(view.strides), view.rank));
}

Tensor Frame::copy_of(const BareTensor& bare) const {
  // A tensor over the same memory would not do: torch follows streams only for what it allocates.
  Tensor copy = empty(bare.dtype, bare.device, static_cast<int>(bare.sizes.size()),
                      bare.sizes.data(), bare.strides.data());
  if (std::ranges::count(bare.sizes, 0) > 0) return copy;
  int64_t span = 1; // Copied flat, since elements may overlap.
  for (size_t k = 0; k < bare.sizes.size(); ++k) span += (bare.sizes[k] - 1) * bare.strides[k];
  auto flatten = [&](void* data) {
    return wrap_memory(data, bare.dtype, bare.device, std::array{span}, std::array{int64_t{1}});
  };
  check(abi().copy(flatten(data_of(copy)).get(), flatten(bare.data).get(), 0), "copy a tensor");
  return copy;
}

void Frame::write_back() {
  for (const auto& [input, copy] : restrided_inputs_)
    check(abi().copy(input.get(), copy.get(), 0), "write into an input");
  restrided_inputs_.clear();
}

void Frame::assign(const View& view, const Item& item, std::string_view source) const {
  const auto* tensor = std::get_if<Tensor>(&item);
  std::span<const int64_t> wanted(sizes(view.sizes), view.rank);
  HOTPASS_CHECK(tensor != nullptr && std::ranges::equal(sizes_of(*tensor), wanted),
                "expected a tensor of sizes [", join(wanted), "] from ", source);
  check(abi().copy(tensor_over(view).get(), tensor->get(), 0), "copy a tensor");
}

Argument Frame::list(SizeSlot first, int count) const {
  return Shape(sizes(first), sizes(first) + count);
}

std::vector<Item> Frame::call(const std::string& name, const std::vector<Argument>& arguments,
                              const std::vector<Item>& operands) const {
  return host_.call(name, {arguments, operands, [this](Expr e) { return evaluate(e); }});
}

int64_t Frame::choose(Device device, const std::string& question, const Race& race) {
  std::pair key(device.cuda, question);
  if (auto known = choices_.find(key); known != choices_.end()) return known->second;
  Item kept = std::move(call("runtime.recall", {Expr(device.cuda), question})[0]);
  if (const auto* winner = std::get_if<int64_t>(&kept)) return choices_[key] = *winner;
  int64_t winner = race();
  call("runtime.remember", {Expr(device.cuda), question, Expr(winner)});
  return choices_[key] = winner;
}

LibrarySettings Frame::library_settings() {
  if (!settings_) settings_ = {std::get<int64_t>(call("runtime.library_settings", {})[0])};
  return *settings_;
}

Tensor Frame::empty(const View& view) const {
  return empty(view.dtype, view.device, view.rank, sizes(view.sizes), sizes(view.strides));
}

Tensor Frame::empty(DType dtype, Device device, int rank, const int64_t* sizes,
                    const int64_t* strides) const {
  Handle handle = nullptr;
  if (abi().empty_strided(rank, sizes, strides, abi().code(dtype), abi().code(device), device.cuda,
                          &handle) == 0) {
    return Tensor(handle);
  }
  return std::get<Tensor>(std::move(call(
      "aten.empty_strided.default",
      {Shape(sizes, sizes + rank), Shape(strides, strides + rank), dtype, {}, device, {}})[0]));
}

Frame::Page Frame::acquire(Device device, int64_t bytes) {
  void* data = nullptr;
  if (device.is_cuda()) {
    use(device);
    if (cuda_abi().raw_alloc(bytes, &data) == 0) return {data, cuda_abi().raw_delete};
  } else if (data = pool::acquire(bytes); data != nullptr) {
    return {data, pool::release};
  }
  const int64_t stride = 1;
  auto tensor = std::make_shared<Tensor>(empty(DType::u8, device, 1, &bytes, &stride));
  return {tensor, data_of(*tensor)};
}

void Frame::allocate(const Phase& phase, const ArenaPlan& plan, const ArenaPlan::Segment& segment) {
  if (segment.begin == phase.begin) pages_.assign(plan.pages.size(), {});
  for (const auto& [member, page, offset] : plan.placements_of(segment)) {
    const Allocation& allocation = *phase.members[member].allocation;
    if (page < 0) {
      allocate(allocation);
      continue;
    }
    Slot& slot = slots_[allocation.view.buffer];
    slot.page = pages_[page].lock();
    if (!slot.page)
      pages_[page] = slot.page = acquire(plan.pages[page].device, plan.pages[page].bytes);
    slot.data = static_cast<char*>(slot.page.get()) + offset;
  }
}

void Frame::allocate(const Allocation& allocation) {
  const View& view = allocation.view;
  bool is_pooled = allocation.owner != Allocation::user && !view.device.is_cuda();
  std::unique_ptr<void, void (*)(void*)> memory(
      is_pooled ? pool::acquire(size(allocation.bytes)) : nullptr, pool::release);
  if (!memory) return hold(view.buffer, empty(view));
  Handle handle = nullptr;
  check(abi().from_blob(
            memory.get(), view.rank, sizes(view.sizes), sizes(view.strides), 0,
            abi().code(view.dtype), abi().cpu, -1, &handle, abi().strided, nullptr, 0,
            [](void*, void* block) { pool::release(block); }, memory.get()),
        "wrap memory in a tensor");
  slots_[view.buffer] = {Tensor(handle), memory.release()}; // The tensor frees it.
}

Tensor Frame::window(const Tensor& base, const View& view, int64_t offset) const {
  Handle handle = nullptr;
  check(abi().reinterpret_tensor(base.get(), view.rank, sizes(view.sizes), sizes(view.strides),
                                 offset, &handle),
        "make a view");
  return Tensor(handle);
}

Item Frame::item(const View& view) const {
  const Item& held = slots_[view.buffer].item;
  if (view.kind == Type::real) return *static_cast<const double*>(data(view));
  if (view.is_whole) return share(held);
  return window(std::get<Tensor>(held), view, size(view.offset));
}

Bare Frame::bare(const View& view) const {
  const Slot& slot = slots_[view.buffer];
  if (!slot.page) return nullptr;
  auto axes = [&](SizeSlot first) { return std::span(sizes(first), view.rank); };
  return std::make_shared<BareTensor>(BareTensor{data(view), slot.page, view.dtype, view.device,
                                                 axes(view.sizes), axes(view.strides), table_});
}

Tensor Frame::borrow(const View& view) const {
  HOTPASS_CHECK(capture_ == nullptr, "work for torch cannot be captured");
  ++borrowings_;
  return tensor_over(view);
}

Tensor Frame::tensor_over(const View& view) const {
  if (std::holds_alternative<Tensor>(slots_[view.buffer].item)) return std::get<Tensor>(item(view));
  auto rank = static_cast<size_t>(view.rank);
  return wrap_memory(data(view), view.dtype, view.device, {sizes(view.sizes), rank},
                     {sizes(view.strides), rank});
}

cuda::Stream Frame::use(Device device) {
  if (device == device_) return capture_ != nullptr ? capture_ : stream_;
  const CudaAbi& cuda = cuda_abi();
  check(guard_ == nullptr ? cuda.create_cuda_guard(device.cuda, &guard_)
                          : cuda.cuda_guard_set_index(guard_, device.cuda),
        "select a GPU");
  check(cuda.get_current_cuda_stream(device.cuda, &stream_), "give its current stream");
  cuda::make_current(device.cuda);
  device_ = device;
  scratch_bytes_ = 0; // The stream may be another now.
  return stream_;
}

void* Frame::scratch(size_t bytes, Device device) {
  if (device.is_cuda()) use(device);
  auto buffer = static_cast<int>(program_.buffer_count);
  if (std::exchange(scratch_device_, device) != device) scratch_bytes_ = 0;
  if (bytes > scratch_bytes_) {
    HOTPASS_CHECK(capture_ == nullptr, "scratch memory cannot grow during a capture");
    release(buffer);
    // A CUDA graph depends on its address.
    const bool must_stay = device.is_cuda() && program_.uses_cuda_graphs && may_share_allocations();
    const int64_t size = std::max(static_cast<int64_t>(bytes), must_stay ? kSteadyPageBytes : 0);
    Page page = acquire(device, size);
    slots_[buffer] = {{}, page.get(), page};
    scratch_bytes_ = size;
  }
  if (device.is_cuda()) scratch_need_ = std::max(scratch_need_, bytes);
  return data(buffer);
}

bool Frame::is_scratch(const void* address) const {
  auto start = reinterpret_cast<uintptr_t>(slots_.back().data);
  return reinterpret_cast<uintptr_t>(address) - start < scratch_bytes_;
}

} // namespace hotpass::runtime
