#include "program/ways.h"

#include <atomic>
#include <bit>
#include <utility>

#include "ir/scaled_matmul.h"

namespace hotpass {
namespace {

/// Below this the host sets the pace, and a timing would measure only that.
constexpr int64_t kLeastTimedFlops = int64_t{1} << 32;

/// A timing stalls the step and needs the code of all ways, so the first way runs until the launch
/// is about to be captured, or has come this often.
constexpr uint32_t kLaunchesBeforeTiming = 16;

class LibraryGemmLauncher : public Launcher {
public:
  LibraryGemmLauncher(const Node& node, cuda::VectorUse use)
      : input_(node.value(0)->type.dtype), output_(node.type().dtype), use_(use) {
    if (node.op != Op::scaled_matmul) return;
    scaling_ = {.b_input = node.value(1)->type.dtype,
                .fast_accumulation = node.arguments[ScaledArgument::fast_accumulation].as<bool>()};
  }

  size_t workspace_bytes(const LaunchArguments&) const override { return cuda::kBlasWorkspace; }

  void launch(const LaunchArguments& arguments, Queue& queue) const override {
    const auto& in = arguments.operands;
    auto matrix = [&](size_t k) {
      return cuda::Operand{in[k].data, in[k].strides[0], in[k].strides[1], 0};
    };
    const int64_t rows = in[0].sizes[0];
    if (rows == 0) return;
    std::optional<cuda::Scaling> scaling = scaling_;
    if (scaling) std::tie(scaling->a_scale, scaling->b_scale) = std::pair(in[4].data, in[5].data);
    cuda::Gemm problem{input_,         output_,   1,         rows,      in[1].sizes[1],
                       in[0].sizes[1], matrix(0), matrix(1), matrix(3), in[2].data,
                       nullptr,        scaling,   use_};
    if (!scaling && in.size() > 4) problem.before_gelu = std::exchange(problem.c.data, in[4].data);
    if (!queue.multiply(problem, arguments.workspace))
      fail<Unavailable>("cuBLASLt has no algorithm for a GEMM of ", rows, " by ", problem.n);
  }

private:
  DType input_, output_;
  cuda::VectorUse use_;
  std::optional<cuda::Scaling> scaling_; ///< Its addresses come with each launch.
};

/// One launch of a way, and where its share of the routines, operands and scalars begins.
struct Member {
  std::shared_ptr<const Launcher> launcher;
  size_t routines, operands, operand_count, scalars;

  LaunchArguments share_of(const LaunchArguments& all) const {
    return {all.operands.subspan(operands, operand_count), all.scalars + scalars, all.workspace,
            all.first_routine + routines};
  }
};

/// Its first scalar is the number of floating-point operations.
class WaysLauncher : public Launcher {
public:
  WaysLauncher(std::vector<std::vector<Member>> ways, std::string question)
      : ways_(std::move(ways)), question_(std::move(question)) {}

  size_t workspace_bytes(const LaunchArguments& arguments) const override {
    size_t most = 0;
    for (const std::vector<Member>& way : ways_) {
      for (const Member& member : way)
        most = std::max(most, member.launcher->workspace_bytes(member.share_of(arguments)));
    }
    return most;
  }

  void launch(const LaunchArguments& arguments, Queue& queue) const override {
    auto run = [&](size_t way) {
      try {
        for (const Member& member : ways_[way])
          queue.launch(*member.launcher, member.share_of(arguments));
      } catch (const Unavailable&) {
        if (way == 0) throw;
        return false;
      }
      return true;
    };
    const int64_t flops = arguments.scalars[0];
    if (flops < kLeastTimedFlops) return void(run(0));
    // A class spans a factor of four. A timing also settles the two beside its own, so that a new
    // length just across a boundary does not stall.
    const int size_class = (std::bit_width(static_cast<uint64_t>(flops)) - 1) / 2;
    std::atomic<uint8_t>& known = winners_[size_class];
    if (known == 0 && queue.is_direct() &&
        (queue.precedes_capture() || ++launches_[size_class] > kLaunchesBeforeTiming)) {
      const auto winner = static_cast<uint8_t>(
          1 + queue.fastest(str(question_, " at 4^", size_class), ways_.size(), run));
      for (int near = size_class - 1; near <= size_class + 1; ++near) {
        uint8_t unknown = 0; // A graph may depend on a winner, so none is replaced.
        winners_[near].compare_exchange_strong(unknown, winner);
      }
    }
    if (!run(std::max(known - 1, 0))) run(0);
  }

private:
  std::vector<std::vector<Member>> ways_;
  std::string question_;
  mutable std::array<std::atomic<uint8_t>, 33> winners_{};   ///< From 1 on, once they are known.
  mutable std::array<std::atomic<uint32_t>, 33> launches_{}; ///< Until then.
};

} // namespace

Instance library_gemm(const Statement& matmul) {
  const Node& node = *matmul.node;
  const Type& a = node.value(0)->type;
  auto place = [&](size_t k) {
    const auto* operand = node.arguments[k].get<Argument::Operand>();
    return operand != nullptr ? matmul.operands[operand->index] : Place{};
  };
  const LibraryEpilogue epilogue = matmul.library_epilogue;
  const auto use = epilogue == LibraryEpilogue::sums_of_a   ? cuda::VectorUse::sums_of_a
                   : epilogue == LibraryEpilogue::sums_of_b ? cuda::VectorUse::sums_of_b
                                                            : cuda::VectorUse::bias;
  const Place vector =
      use != cuda::VectorUse::bias
          ? Place{matmul.results[1], {.dtype = node.type().dtype, .device = a.device}}
          : place(2);
  Instance instance{
      .kind = WorkKind::matmul,
      .name = str("matmul ", a.dtype),
      .operands = {{place(0)}, {place(1)}, {vector}, {{matmul.results[0], node.type()}}},
      .launcher = std::make_shared<LibraryGemmLauncher>(node, use),
      .flops = 2 * a.numel() * node.type().sizes[1]};
  if (node.op == Op::scaled_matmul) {
    for (size_t k : {ScaledArgument::a_scale, ScaledArgument::b_scale})
      instance.operands.push_back({place(k)});
  }
  if (epilogue == LibraryEpilogue::gelu)
    instance.operands.push_back({{matmul.results[1], node.type()}});
  return instance;
}

Instance fastest_of(std::vector<std::vector<Instance>> ways, const Node& matmul) {
  const Instance& ours = ways.back().front();
  Instance all{.kind = ours.kind,
               .name = ours.name,
               .scalars = {ours.flops},
               .flops = ours.flops,
               .shapes = ours.shapes};
  std::string question;
  for (const Value* factor : {matmul.value(0), matmul.value(1)}) {
    for (Expr size : factor->type.sizes) question += size.constant() ? str(size, ' ') : "any ";
  }
  std::vector<std::vector<Member>> members(ways.size());
  for (size_t way = 0; way < ways.size(); ++way) {
    for (Instance& part : ways[way]) {
      members[way].push_back({part.launcher, all.routines.size(), all.operands.size(),
                              part.operands.size(), all.scalars.size()});
      std::ranges::move(part.routines, std::back_inserter(all.routines));
      std::ranges::move(part.operands, std::back_inserter(all.operands));
      std::ranges::move(part.scalars, std::back_inserter(all.scalars));
      question += str(' ', part.name);
    }
  }
  all.optional_routines = all.routines.size() - members.at(1).front().routines;
  all.launcher = std::make_shared<WaysLauncher>(std::move(members), std::move(question));
  return all;
}

} // namespace hotpass
