#include "runtime/loop.h"

#include "ir/loop.h"

namespace hotpass::runtime {
namespace {

using Sizes = std::vector<int64_t>;

Tensor new_contiguous(const Frame& frame, const Sizes& sizes, DType dtype, Device device) {
  Sizes strides(sizes.size(), 1);
  for (size_t k = sizes.size(); k-- > 1;)
    strides[k - 1] = strides[k] * std::max<int64_t>(sizes[k], 1);
  Handle handle = nullptr;
  if (abi().empty_strided(std::ssize(sizes), sizes.data(), strides.data(), abi().code(dtype),
                          abi().code(device), device.cuda, &handle) == 0)
    return Tensor(handle);
  // Python raises what the user expects when there is no room.
  const Shape shape(sizes.begin(), sizes.end());
  return std::get<Tensor>(
      std::move(frame.call("aten.empty.memory_format", {shape, dtype, {}, device, {}, {}})[0]));
}

Tensor strided(const Tensor& base, std::span<const int64_t> sizes, std::span<const int64_t> strides,
               int64_t offset) {
  Handle handle = nullptr;
  check(abi().reinterpret_tensor(base.get(), std::ssize(sizes), sizes.data(), strides.data(),
                                 offset, &handle),
        "make a view");
  return Tensor(handle);
}

Tensor row_of(const Tensor& all, int64_t row) {
  return strided(all, sizes_of(all).subspan(1), strides_of(all).subspan(1),
                 row * strides_of(all)[0]);
}

void copy_into(const Tensor& to, const Tensor& from) {
  check(abi().copy(to.get(), from.get(), 0), "copy a tensor");
}

/// A result that gains one row in each iteration. Its room doubles when it is full.
class Stack {
public:
  Stack(const Frame& frame, const Type& type, int64_t room) : frame_(frame), type_(type) {
    sizes_.push_back(room);
    for (int k = 1; k < type.rank(); ++k) sizes_.push_back(frame.evaluate(type.sizes[k]));
    all_ = new_contiguous(frame, sizes_, type.dtype, type.device);
  }

  Tensor add_row() {
    if (rows_ == sizes_[0]) {
      const Tensor so_far = filled();
      sizes_[0] *= 2;
      all_ = new_contiguous(frame_, sizes_, type_.dtype, type_.device);
      copy_into(filled(), so_far);
    }
    return row_of(all_, rows_++);
  }

  Tensor filled() const {
    Sizes sizes = sizes_;
    sizes[0] = rows_;
    return strided(all_, sizes, strides_of(all_), 0);
  }

private:
  const Frame& frame_;
  const Type& type_;
  Sizes sizes_;
  Tensor all_;
  int64_t rows_ = 0;
};

std::vector<Item> items_of(const Frame& frame, const Arguments& arguments, size_t position) {
  std::vector<Item> items;
  for (const Argument& argument : arguments.list[position].as<Argument::List>()) {
    if (const auto* operand = argument.get<Argument::Operand>()) {
      items.push_back(share(arguments.operands[operand->index]));
    } else if (const auto* e = argument.get<Expr>()) {
      items.emplace_back(arguments.evaluate(*e));
    } else {
      items.push_back(std::move(frame.call("runtime.literal", {argument})[0]));
    }
  }
  return items;
}

void append_shared(std::vector<Item>& to, const std::vector<Item>& items) {
  for (const Item& item : items) to.push_back(share(item));
}

} // namespace

bool reads_integer(const Node& call) {
  return call.name == "aten._local_scalar_dense.default" && call.operands.size() == 1 &&
         call.operands[0]->type.kind == Type::tensor && call.operands[0]->type.rank() == 0 &&
         call.results.size() == 1 && call.type().kind == Type::integer;
}

int64_t read_integer(const Frame& frame, Item item) {
  if (const auto* tensor = std::get_if<Tensor>(&item)) {
    const Tensor on_host = new_contiguous(frame, {}, DType::i64, {});
    if (abi().copy(on_host.get(), tensor->get(), 0) == 0)
      return *static_cast<const int64_t*>(data_of(on_host));
    std::vector<Item> operand; // Python raises what has gone wrong on the GPU.
    operand.push_back(std::move(item));
    item = std::move(
        frame.call("aten._local_scalar_dense.default", {Argument::Operand{0}}, operand)[0]);
  }
  const auto* truth = std::get_if<bool>(&item);
  return truth != nullptr ? int64_t{*truth} : std::get<int64_t>(item);
}

LoopRunner::LoopRunner(const Node& loop, LoopPrograms programs, const std::shared_ptr<Host>& host)
    : loop_(loop), body_(std::move(programs.body), host), stacks_(std::move(programs.stacks)) {
  if (programs.condition) condition_.emplace(std::move(*programs.condition), host);
}

std::vector<Item> LoopRunner::run(const Frame& frame, const Arguments& arguments) {
  using L = LoopArgument;
  constexpr int64_t kFirstRoom = 4;
  constexpr int64_t kIterationsBetweenSignals = 1024;
  std::vector<Item> carried = items_of(frame, arguments, L::carried);
  const std::vector<Item> sliced = items_of(frame, arguments, L::sliced);
  const std::vector<Item> captured = items_of(frame, arguments, L::captured);
  const int64_t count =
      condition_ ? kFirstRoom : arguments.evaluate(arguments.list[L::trip_count].as<Expr>());
  for (const Item& tensor : sliced) {
    HOTPASS_CHECK(sizes_of(std::get<Tensor>(tensor))[0] == count, "a loop of ", count,
                  " iterations cannot slice a tensor of another length in ", *loop_.origin);
  }
  std::vector<Stack> stacks;
  stacks.reserve(stacks_.size());
  for (size_t k : stacks_) stacks.emplace_back(frame, loop_.results[k].type, count);

  int64_t done = 0;
  auto goes_on = [&] {
    if (!condition_) return done < count;
    std::vector<Item> inputs;
    append_shared(inputs, carried);
    append_shared(inputs, captured);
    return read_integer(frame, std::move(condition_->run(std::move(inputs))[0])) != 0;
  };
  while (goes_on()) {
    for (const Item& tensor : sliced) carried.emplace_back(row_of(std::get<Tensor>(tensor), done));
    append_shared(carried, captured);
    for (Stack& stack : stacks) carried.emplace_back(stack.add_row());
    carried = body_.run(std::move(carried));
    // Python handles Ctrl-C only while it runs, and the condition may hold for ever.
    if (++done % kIterationsBetweenSignals == 0 && condition_) frame.call("runtime.literal", {0});
  }

  for (size_t k = 0; done == 0 && k < carried.size(); ++k) {
    const auto* initial = std::get_if<Tensor>(&carried[k]);
    if (initial == nullptr) continue;
    const Type& type = loop_.results[k].type;
    const std::span<const int64_t> sizes = sizes_of(*initial);
    Tensor own = new_contiguous(frame, {sizes.begin(), sizes.end()}, type.dtype, type.device);
    copy_into(own, *initial);
    carried[k] = std::move(own);
  }
  const size_t first_stack = carried.size();
  carried.resize(loop_.results.size());
  for (size_t k = 0; k < stacks.size(); ++k) {
    if (done == 0 && arguments.list[L::history].as<bool>())
      copy_into(stacks[k].add_row(), std::get<Tensor>(carried[stacks_[k] - first_stack]));
    carried[stacks_[k]] = stacks[k].filled();
  }
  return carried;
}

} // namespace hotpass::runtime
