#include "runtime/convolution.h"

#include "cuda/libraries/cudnn.h"

namespace hotpass::runtime {
namespace {

using Problem = cuda::ConvolutionProblem;

/// The input, the weight and the output.
std::array<const View*, 3> by_role(const LibraryCall& call, Problem::Role result) {
  const View* first = call.arguments.data();
  const View* second = first + 1;
  const View* own = call.results.data();
  return result == Problem::output  ? std::array{first, second, own}
         : result == Problem::input ? std::array{own, second, first}
                                    : std::array{second, own, first};
}

} // namespace

void convolve(Frame& frame, const LibraryCall& call) {
  const Node& node = *call.node;
  Device device = call.results[0].device;
  const LibrarySettings settings = frame.library_settings();
  Problem problem{.result = node.op == Op::convolution                  ? Problem::output
                            : node.op == Op::convolution_input_gradient ? Problem::input
                                                                        : Problem::weight,
                  .dtype = call.results[0].dtype,
                  .settings = {settings.convolves_in_tf32(), settings.convolves_deterministically(),
                               settings.timed_engines()}};
  auto views = by_role(call, problem.result);
  bool is_usual = device.is_cuda(); // ATen splits a batch that is too large for 32-bit indices.
  for (size_t role = 0; role < views.size(); ++role) {
    problem.data[role] = frame.data(*views[role]);
    std::copy_n(frame.sizes(views[role]->sizes), 4, problem.sizes[role].begin());
    auto [n, c, h, w] = problem.sizes[role];
    is_usual &= std::min({n, c, h, w}) > 0 && n * c * h * w <= limits(DType::i32).high;
  }
  auto pair = [&](size_t k) {
    const auto& list = node.arguments[k].as<Argument::List>();
    return std::array{frame.evaluate(list[0].as<Expr>()), frame.evaluate(list[1].as<Expr>())};
  };
  std::tie(problem.stride, problem.padding, problem.dilation) =
      std::tuple(pair(2), pair(3), pair(4));
  Choose choose = [&](const std::string& question, const Race& race) {
    return frame.choose(device, question, race);
  };
  if (settings.uses_cudnn() && is_usual &&
      cuda::convolve(
          problem, device.cuda, frame.use(device),
          [&](size_t bytes) { return frame.scratch(bytes, device); }, choose)) {
    return;
  }
  std::vector<Item> operands;
  operands.reserve(views.size());
  for (const View* view : views) operands.emplace_back(frame.borrow(*view));
  auto list = [](const std::array<int64_t, 2>& numbers) {
    return Shape(numbers.begin(), numbers.end());
  };
  using Operand = Argument::Operand;
  frame.call("runtime.convolve",
             {Expr(int64_t{problem.result}), Operand{0}, Operand{1}, Operand{2},
              list(problem.stride), list(problem.padding), list(problem.dilation),
              Expr(frame.evaluate(node.arguments[5].as<Expr>()))},
             operands);
}

} // namespace hotpass::runtime
