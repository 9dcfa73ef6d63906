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
    problem.sizes[role] = std::span(frame.sizes(views[role]->sizes), views[role]->rank);
    const int64_t elements = cuda::elements_in(problem.sizes[role]);
    is_usual &= elements > 0 && elements <= limits(DType::i32).high;
  }
  auto setting = [&](size_t k) {
    std::vector<int64_t> numbers;
    for (const Argument& entry : node.arguments[k].as<Argument::List>())
      numbers.push_back(frame.evaluate(entry.as<Expr>()));
    return numbers;
  };
  problem.stride = setting(2);
  problem.padding = setting(3);
  problem.dilation = setting(4);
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
  auto list = [](const std::vector<int64_t>& numbers) {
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
