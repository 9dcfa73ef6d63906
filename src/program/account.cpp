#include "program/account.h"

#include <numeric>
#include <set>

#include "ops/table.h"

namespace hotpass {
namespace {

class Accountant {
public:
  Accountant(const Program& program, const std::vector<int64_t>& sizes)
      : program_(program), sizes_(sizes), writers_(program.buffer_count),
        bytes_(program.buffer_count) {
    arrive(program.inputs);
  }

  void add(const Program::Action& action) {
    accounts.push_back({.device = device_of(program_, action)});
    for (const Allocation& allocation : action.allocations) measure(allocation.view);
    std::visit([&](const auto& work) { describe(work, accounts.back()); }, action.work);
  }

  std::vector<ActionAccount> accounts;

private:
  /// Elements that share a place, as in a broadcast, count once.
  void measure(const View& view) {
    if (sizes_.empty() || view.kind != Type::tensor) return;
    int64_t bytes = size_of(view.dtype);
    for (int k = 0; k < view.rank; ++k)
      bytes *= sizes_[view.strides + k] == 0 ? 1 : sizes_[view.sizes + k];
    bytes_[view.buffer] = bytes;
  }

  void arrive(const Arrivals& arrivals) {
    for (const Arrival& arrival : arrivals.values) measure(arrival.view);
  }

  void read(int buffer) {
    if (buffer >= 0) accounts.back().after = std::max(accounts.back().after, writers_[buffer]);
  }
  void write(int buffer) { writers_[buffer] = accounts.size() - 1; }

  static void list_origins(const std::vector<const Origin*>& origins, ActionAccount& account) {
    std::set<std::pair<std::string_view, std::string_view>> seen;
    for (const Origin* origin : origins) {
      if (seen.emplace(origin->op, origin->line).second) account.origins.push_back(origin);
    }
  }

  void describe(const Launch& launch, ActionAccount& account) {
    const KernelSpec& spec = program_.routines[launch.routine].spec;
    account.kind = "kernel";
    account.name = spec.name;
    account.reason = launch.apart;
    list_origins(launch.origins, account);

    // A gather or a slice touches only as much of a buffer as the kernel has elements.
    const Kernel& kernel = spec.kernel;
    int64_t elements = sizes_.empty() ? 0
                                      : program_.sizes.evaluate(kernel.rows, sizes_) *
                                            program_.sizes.evaluate(kernel.columns, sizes_);
    std::map<std::pair<Code, int>, int64_t> touched;
    for (const Instruction& i : kernel.code) {
      if (!i.is_access()) continue;
      for (size_t k = i.buffer; k < launch.buffers.size(); k += spec.parameters.size())
        touched[{i.code, launch.buffers[k]}] += elements * size_of(i.dtype);
    }
    for (auto [use, bytes] : touched) { // Loads come first.
      use.first == Code::load ? read(use.second) : write(use.second);
      account.bytes += std::min(bytes, bytes_[use.second]);
      // A copy computes nothing, so it goes by what it writes.
      if (use.first == Code::store && launch.origins.empty())
        account.origins.push_back(&program_.memory.lifetimes[use.second].origin);
    }
  }

  void describe(const Product& product, ActionAccount& account) {
    account.kind = "product";
    account.origins = {product.node->origin.get()};
    for (const View* view : {&product.a, &product.b, &product.bias}) read(view->buffer);
    write(product.out.buffer);
    account.name = str("matmul ", product.a.dtype);
    if (sizes_.empty()) return;
    std::span a(sizes_.data() + product.a.sizes, product.a.rank);
    std::span b(sizes_.data() + product.b.sizes, product.b.rank);
    account.name += str('[', join(a), "] x [", join(b), ']');
    account.flops = std::accumulate(a.begin(), a.end(), 2 * b.back(), std::multiplies());
  }

  void describe(const FusedProduct& product, ActionAccount& account) {
    using G = GroupedArgument;
    const cuda::GroupedVariant& variant = program_.grouped_products[product.routine].variant;
    account.kind = "product";
    account.name = cuda::grouped_name(variant);
    account.origins = {product.node->origin.get()};
    list_origins(product.origins, account);
    for (const View& view : product.arguments) read(view.buffer);
    for (const auto& [view, is_written] : product.accesses)
      is_written ? write(view.buffer) : read(view.buffer);
    if (sizes_.empty()) return;
    auto size = [&](size_t argument, int axis) {
      return sizes_[product.arguments[argument].sizes + axis];
    };
    int axis = variant.form == cuda::GroupedVariant::outer ? 1 : 0; // That the groups share out.
    account.flops = 2 * (variant.gathers_a ? size(G::a_index, 0) : size(G::a, axis)) *
                    size(G::a, 1 - axis) * size(G::b, 2 - axis);
  }

  void describe(const Attend& step, ActionAccount& account) {
    account.kind = "attention";
    account.name = str("hotpass_", step.node->op);
    account.origins = {step.node->origin.get()};
    for (const View& view : step.arguments) read(view.buffer);
    for (const View& view : step.results) write(view.buffer);
  }

  void describe(const Invoke& call, ActionAccount& account) {
    const Origin& origin = *call.node->origin;
    account.kind = "call";
    account.name = call.node->name;
    account.origins = {&origin};
    bool lacks_rule = origin.op == account.name && operators().find(origin.op) == nullptr;
    account.reason = lacks_rule ? "it has no rule" : origin.refusal;
    for (const View& view : call.operands) read(view.buffer);
    for (const Arrival& result : call.results.values) write(result.view.buffer);
    arrive(call.results);
  }

  static void describe(const Check&, ActionAccount& account) {
    account.kind = account.name = "check";
  }

  const Program& program_;
  const std::vector<int64_t>& sizes_;
  std::vector<std::optional<size_t>> writers_; ///< For each buffer.
  std::vector<int64_t> bytes_;
};

Device device_of(const Node& node) {
  auto is_on_gpu = [](const Type& type) { return type.has_elements() && type.device.is_cuda(); };
  for (const Value& result : node.results) {
    if (is_on_gpu(result.type)) return result.type.device;
  }
  for (const Value* operand : node.operands) {
    if (is_on_gpu(operand->type)) return operand->type.device;
  }
  return {};
}

} // namespace

std::vector<ActionAccount> account_for(const Program& program, const std::vector<int64_t>& sizes) {
  Accountant accountant(program, sizes);
  for (const Program::Action& action : program.actions) accountant.add(action);
  return std::move(accountant.accounts);
}

Device device_of(const Program& program, const Program::Action& action) {
  return std::visit(
      [&]<class Work>(const Work& work) -> Device {
        if constexpr (std::is_same_v<Work, Launch>) {
          return program.routines[work.routine].device;
        } else if constexpr (std::is_same_v<Work, Check>) {
          return {};
        } else {
          return device_of(*work.node);
        }
      },
      action.work);
}

} // namespace hotpass
