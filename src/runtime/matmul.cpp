#include "runtime/matmul.h"

#include <cstring>

#include "runtime/gemm_race.h"
#include "templates/attention/cpu.h"

namespace hotpass::runtime {
namespace {

/// Below this many rows or columns a product is bound by memory, and packing does not pay.
constexpr int64_t kLeastForGemm = 16;

/// An operand of a product, as a batch of matrices.
struct Matrices {
  Matrices(const Frame& frame, const View& view)
      : batch(view.rank == 3 ? frame.size(view.sizes) : 1),
        rows(frame.size(view.sizes + view.rank - 2)),
        columns(frame.size(view.sizes + view.rank - 1)),
        at{frame.data(view), frame.size(view.strides + view.rank - 2),
           frame.size(view.strides + view.rank - 1),
           view.rank == 3 ? frame.size(view.strides) : 0} {
    // The stride of an axis of size 1 is arbitrary, but libraries check it.
    if (columns == 1) at.column_stride = 1;
    if (rows == 1) at.row_stride = at.column_stride == 1 ? std::max(at.row_stride, columns) : 1;
    if (columns == 1 && rows != 1) at.row_stride = std::max<int64_t>(at.row_stride, 1);
  }

  cpu::Matrix on_cpu(int64_t k) const {
    return {static_cast<float*>(at.data) + k * at.batch_stride, at.row_stride, at.column_stride};
  }

  int64_t batch, rows, columns;
  cuda::Operand at;
};

void multiply_on_cpu(const Matrices& a, const Matrices& b, const Matrices& c, const void* bias,
                     const void* addend) {
  if (addend != nullptr) std::memcpy(c.at.data, addend, c.rows * c.columns * sizeof(float));
  int threads = thread_count();
  bool one_each = c.batch >= threads;
  auto run = [&](int64_t k) {
    cpu::gemm({c.rows, c.columns, a.columns, a.on_cpu(k), b.on_cpu(k), c.on_cpu(k),
               static_cast<const float*>(bias), addend != nullptr},
              one_each ? 1 : threads, parallel_for);
  };
  if (one_each) return cpu::for_each_task(parallel_for, c.batch, run);
  for (int64_t k = 0; k < c.batch; ++k) run(k);
}

/// ATen honours the user's settings for f32 products, and knows old cards.
void multiply_with_aten(Frame& frame, const Product& product) {
  std::vector<Item> operands;
  for (const View* view : {&product.out, &product.a, &product.b, &product.bias}) {
    operands.push_back(view->buffer < 0 ? Item() : frame.borrow(*view));
  }
  auto at = [&](size_t k) { return std::get<Tensor>(operands[k]).get(); };
  const AtenMatmuls& aten = product.out.device.is_cuda() ? cuda_abi().matmuls : abi().matmuls;
  if (product.out.dtype == product.a.dtype) {
    Status status = product.bias.buffer >= 0
                        ? aten.addmm_out(at(0), at(3), at(1), at(2), 1, 1)
                        : (product.out.rank == 3 ? aten.bmm_out : aten.mm_out)(at(0), at(1), at(2));
    if (status == 0) return;
  }
  using Operand = Argument::Operand;
  frame.call("runtime.multiply", {Operand{0}, Operand{1}, Operand{2}, Operand{3}}, operands);
}

/// The groups share out either the rows of `a` and of the result, or the inner axis.
void multiply_groups(Frame& frame, const Product& product) {
  if (product.out.device.is_cuda() || product.a.dtype != DType::f32 || !cpu::has_gemm()) {
    std::vector<Item> operands;
    for (const View* view : {&product.out, &product.a, &product.b, &product.ends})
      operands.emplace_back(frame.borrow(*view));
    using Operand = Argument::Operand;
    frame.call("runtime.multiply_groups", {Operand{0}, Operand{1}, Operand{2}, Operand{3}},
               operands);
    return;
  }
  Matrices a(frame, product.a);
  Matrices b(frame, product.b);
  Matrices c(frame, product.out);
  bool by_rows = product.b.rank == 3;
  std::span ends(static_cast<const int32_t*>(frame.data(product.ends)),
                 static_cast<size_t>(frame.size(product.ends.sizes)));
  HOTPASS_CHECK(
      std::ssize(ends) == (by_rows ? b : c).batch && a.columns == b.rows &&
          std::ranges::is_sorted(ends) &&
          (ends.empty() || (ends.front() >= 0 && ends.back() <= (by_rows ? a.rows : b.rows))),
      "the ends of the experts' groups do not fit the rows");
  int threads = thread_count();
  for (int64_t k = 0; k < std::ssize(ends); ++k) {
    int64_t begin = k == 0 ? 0 : ends[k - 1];
    int64_t count = ends[k] - begin;
    cpu::Gemm part{c.rows, c.columns, a.columns, a.on_cpu(0), b.on_cpu(k), c.on_cpu(k)};
    (by_rows ? part.m : part.k) = count;
    part.a.data += begin * (by_rows ? part.a.row_stride : part.a.column_stride);
    cpu::Matrix& other = by_rows ? part.c : part.b;
    other.data += begin * other.row_stride;
    cpu::gemm(part, threads, parallel_for);
  }
  if (!by_rows) return;
  auto* result = static_cast<float*>(c.at.data);
  std::fill(result + (ends.empty() ? 0 : ends.back()) * c.columns, result + c.rows * c.columns,
            0.0F);
}

/// Keeps copies of the inputs that do not start on a 16-byte boundary.
class Aligner {
public:
  struct Memory {
    void* data;
    const int64_t* strides;
  };

  explicit Aligner(Frame& frame) : frame_(frame) {}

  Memory align(const View& view) {
    void* data = frame_.data(view);
    if (!view.device.is_cuda() || reinterpret_cast<uintptr_t>(data) % 16 == 0)
      return {data, frame_.sizes(view.strides)};
    std::vector<Item> source;
    source.emplace_back(frame_.borrow(view));
    const char* format = frame_.size(view.strides + view.rank - 1) == 1 ? "contiguous" : "preserve";
    copies_.push_back(std::move(
        frame_.call("aten.clone.default",
                    {Argument::Operand{0}, Argument::Keyword{"format", format}}, source)[0]));
    const Tensor& copy = std::get<Tensor>(copies_.back());
    return {data_of(copy), strides_of(copy).data()};
  }

private:
  Frame& frame_;
  std::vector<Item> copies_;
};

} // namespace

void parallel_for(int64_t count, void (*body)(int64_t, int64_t, void*), void* context) {
  check(abi().parallel_for(0, count, 1, body, context), "run on its threads");
}

void multiply(Frame& frame, const Product& product, cuda::Tuning tuning) {
  if (product.ends.buffer >= 0) return multiply_groups(frame, product);
  Matrices a(frame, product.a);
  Matrices b(frame, product.b);
  Matrices c(frame, product.out);
  if (c.batch == 0 || c.rows == 0 || c.columns == 0) return;
  Device device = product.out.device;
  const void* bias = product.bias.rank == 1 ? frame.data(product.bias) : nullptr;
  const void* addend = product.bias.rank == 2 ? frame.data(product.bias) : nullptr;
  if (device.is_cuda()) {
    cuda::Stream stream = frame.use(device);
    Choose choose = [&frame, device](const std::string& question, const Race& race) {
      return frame.choose(device, question, race);
    };
    if (is_half(product.a.dtype) && a.columns > 0 &&
        cuda::multiply({element_of(product.a.dtype), element_of(product.out.dtype), c.batch, c.rows,
                        c.columns, a.columns, a.at, b.at, c.at, bias, addend},
                       device.cuda, stream, frame.scratch(cuda::kBlasWorkspace), tuning, choose)) {
      return;
    }
  } else if (product.a.dtype == DType::f32 && std::min(c.rows, c.columns) >= kLeastForGemm &&
             cpu::has_gemm() && (tuning == cuda::Tuning::never || is_own_gemm_faster(frame))) {
    return multiply_on_cpu(a, b, c, bias, addend);
  }
  multiply_with_aten(frame, product);
}

void multiply(Frame& frame, const FusedProduct& product, const GroupedRoutine& routine,
              const cuda::GroupedProduct& kernel) {
  using G = GroupedArgument;
  const auto& in = product.arguments;
  const cuda::GroupedVariant& variant = routine.variant;
  bool is_weight_gradient = variant.form == cuda::GroupedVariant::outer;
  cuda::Stream stream = frame.use(routine.device);
  Aligner aligner(frame);
  auto factor = [&](const View& view, const View& index,
                    bool is_transposed) -> cuda::GroupedFactor {
    Aligner::Memory memory = aligner.align(view);
    int down = view.rank - (is_transposed ? 1 : 2);
    int across = view.rank - (is_transposed ? 2 : 1);
    return {memory.data,
            frame.size(view.sizes + down),
            frame.size(view.sizes + across),
            memory.strides[down],
            view.rank == 3 ? memory.strides[0] : 0,
            static_cast<const int32_t*>(frame.data(index))};
  };
  cuda::GroupedArguments arguments{
      .a = factor(in[G::a], in[G::a_index], is_weight_gradient),
      .b = factor(in[G::b], in[G::b_index], variant.form == cuda::GroupedVariant::rows_transposed),
      .ends = static_cast<const int32_t*>(frame.data(in[G::ends])),
      .groups = frame.size(in[G::ends].sizes)};
  arguments.rows = variant.gathers_a ? frame.size(in[G::a_index].sizes) : arguments.a.rows;
  for (const auto& [view, is_written] : product.accesses) {
    Aligner::Memory memory{frame.data(view), frame.sizes(view.strides)};
    if (memory.strides[1] == 1) {
      HOTPASS_CHECK(!is_written || reinterpret_cast<uintptr_t>(memory.data) % 16 == 0,
                    "the result of a grouped GEMM is not aligned to 16 bytes");
      memory = aligner.align(view);
    }
    arguments.accesses.push_back({memory.data, memory.strides[0] * size_of(view.dtype)});
  }
  if (is_weight_gradient) arguments.counter = frame.scratch(sizeof(uint32_t));
  kernel.run(arguments, stream);
}

void attend(Frame& frame, const Attend& step, const AttentionRoutine& routine,
            const std::optional<cuda::Attention>& kernel, const KernelSink& sink) {
  using A = AttentionArgument;
  const auto& in = step.arguments;
  const auto& literals = step.node->arguments;
  if (kernel) frame.use(routine.device);

  Aligner aligner(frame);
  auto heads = [&](const View& view) -> Heads {
    Aligner::Memory memory = aligner.align(view);
    auto stride = [&](int axis) {
      return frame.size(view.sizes + axis) == 1 ? 0 : memory.strides[axis];
    };
    return {memory.data, stride(0), stride(1), stride(2)};
  };

  const int64_t* q = frame.sizes(in[A::q].sizes);
  const int64_t* k = frame.sizes(in[A::k].sizes);
  AttentionProblem arguments{
      .batch = q[0],
      .query_heads = q[1],
      .key_heads = k[1],
      .queries = q[2],
      .keys = k[2],
      .window = frame.size(step.window),
      .scale = static_cast<float>(literals[A::scale].as<double>()),
      .dropout = static_cast<float>(literals[A::dropout].as<double>()),
      .q = heads(in[A::q]),
      .k = heads(in[A::k]),
      .v = heads(in[A::v]),
      .out = heads(routine.is_backward ? in[A::out] : step.results[0]),
      .lse = static_cast<float*>(frame.data(routine.is_backward ? in[A::lse] : step.results[1])),
      .key_mask = static_cast<const uint8_t*>(frame.data(in[A::key_mask])),
      .documents = static_cast<const int32_t*>(frame.data(in[A::documents])),
      .seed = static_cast<const int64_t*>(frame.data(in[A::seed])),
      .stream_id =
          routine.variant.dropout ? static_cast<uint32_t>(literals[A::stream].integer()) : 0,
  };
  if (routine.is_backward) {
    arguments.d_out = heads(in[A::gradient]);
    arguments.d_q = heads(step.results[0]);
    arguments.d_k = heads(step.results[1]);
    arguments.d_v = heads(step.results[2]);
  }
  if (!kernel) {
    return cpu::attend(arguments, q[3], {routine.variant.causal, routine.variant.windowed},
                       routine.is_backward, parallel_for);
  }
  if (routine.is_backward)
    arguments.workspace = frame.scratch(cuda::attention_workspace(routine.variant, arguments));
  for (const cuda::KernelCall& call : kernel->calls(arguments)) sink(call);
}

} // namespace hotpass::runtime
