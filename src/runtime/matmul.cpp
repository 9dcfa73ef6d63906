#include "runtime/matmul.h"

#include <cstring>

#include "cpu/gemm.h"
#include "ir/scaled_matmul.h"
#include "runtime/gemm_race.h"

namespace hotpass::runtime {
namespace {

/// Below this many rows or columns a matmul is bound by memory, and packing does not pay.
constexpr int64_t kLeastForGemm = 16;

struct Matmul {
  const View &out, &a, &b, &bias;
};

/// An operand of a matmul, as a batch of matrices.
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
  if (addend != nullptr && addend != c.at.data)
    std::memcpy(c.at.data, addend, c.rows * c.columns * sizeof(float));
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

/// ATen takes any dtype and layout, and knows old cards.
void multiply_with_aten(Frame& frame, const Matmul& matmul) {
  std::vector<Item> operands;
  for (const View* view : {&matmul.out, &matmul.a, &matmul.b, &matmul.bias}) {
    operands.emplace_back();
    if (view->buffer >= 0) operands.back() = frame.borrow(*view);
  }
  auto at = [&](size_t k) { return std::get<Tensor>(operands[k]).get(); };
  const AtenMatmuls& aten = matmul.out.device.is_cuda() ? cuda_abi().matmuls : abi().matmuls;
  if (matmul.out.dtype == matmul.a.dtype) {
    Status status = matmul.bias.buffer >= 0
                        ? aten.addmm_out(at(0), at(3), at(1), at(2), 1, 1)
                        : (matmul.out.rank == 3 ? aten.bmm_out : aten.mm_out)(at(0), at(1), at(2));
    if (status == 0) return;
  }
  using Operand = Argument::Operand;
  frame.call("runtime.multiply", {Operand{0}, Operand{1}, Operand{2}, Operand{3}}, operands);
}

std::optional<cuda::Scaling> scaling_of(const Frame& frame, const LibraryCall& call) {
  using S = ScaledArgument;
  if (call.node->op != Op::scaled_matmul) return std::nullopt;
  return cuda::Scaling{call.arguments[S::b].dtype, frame.data(call.arguments[S::a_scale]),
                       frame.data(call.arguments[S::b_scale]),
                       call.node->arguments[S::fast_accumulation].as<bool>()};
}

/// Widens the factors and multiplies them in f32, which gives the same products.
void emulate_scaled(Frame& frame, const LibraryCall& call) {
  std::vector<Item> operands;
  std::vector<Argument> arguments;
  auto pass = [&](const View& view) {
    arguments.emplace_back(Argument::Operand{static_cast<int>(operands.size())});
    operands.emplace_back();
    if (view.buffer >= 0) operands.back() = frame.borrow(view);
  };
  pass(call.results[0]);
  for (size_t k = 0; k <= ScaledArgument::b_scale; ++k) pass(call.arguments[k]);
  frame.call("runtime.multiply_scaled", arguments, operands);
}

/// The groups share out either the rows of `a` and of the result, or the inner axis.
void multiply_groups(Frame& frame, const Matmul& matmul, const View& group_ends) {
  if (matmul.out.device.is_cuda() || matmul.a.dtype != DType::f32 || !cpu::has_gemm()) {
    std::vector<Item> operands;
    for (const View* view : {&matmul.out, &matmul.a, &matmul.b, &group_ends})
      operands.emplace_back(frame.borrow(*view));
    using Operand = Argument::Operand;
    frame.call("runtime.multiply_groups", {Operand{0}, Operand{1}, Operand{2}, Operand{3}},
               operands);
    return;
  }
  Matrices a(frame, matmul.a);
  Matrices b(frame, matmul.b);
  Matrices c(frame, matmul.out);
  bool by_rows = matmul.b.rank == 3;
  std::span ends(static_cast<const int32_t*>(frame.data(group_ends)),
                 static_cast<size_t>(frame.size(group_ends.sizes)));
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

} // namespace

void multiply(Frame& frame, const LibraryCall& call, cuda::Tuning tuning) {
  const Matmul matmul{call.results[0], call.arguments[0], call.arguments[1], call.arguments[2]};
  ProfiledSpan span = matmul.out.device.is_cuda() ? nullptr : profile_as("hotpass_matmul");
  if (call.node->op == Op::grouped_matmul) return multiply_groups(frame, matmul, call.arguments[2]);
  Matrices a(frame, matmul.a);
  Matrices b(frame, matmul.b);
  Matrices c(frame, matmul.out);
  if (c.batch == 0 || c.rows == 0 || c.columns == 0) return;
  Device device = matmul.out.device;
  const void* bias = matmul.bias.rank == 1 ? frame.data(matmul.bias) : nullptr;
  const void* addend = matmul.bias.rank == 2 ? frame.data(matmul.bias) : nullptr;
  if (a.columns == 0 && addend == c.at.data) return;
  if (device.is_cuda()) {
    cuda::Stream stream = frame.use(device);
    Choose choose = [&frame, device](const std::string& question, const Race& race) {
      return frame.choose(device, question, race);
    };
    const bool is_f32 = matmul.a.dtype == DType::f32;
    const LibrarySettings settings = is_f32 ? frame.library_settings() : LibrarySettings{};
    if ((is_f32 || is_narrow_float(matmul.a.dtype)) && !settings.multiplies_otherwise() &&
        a.columns > 0 &&
        cuda::multiply({matmul.a.dtype, matmul.out.dtype, c.batch, c.rows, c.columns, a.columns,
                        a.at, b.at, c.at, bias, addend, scaling_of(frame, call),
                        cuda::VectorUse::bias, settings.multiplies_in_tf32()},
                       device.cuda, stream, frame.scratch(cuda::kBlasWorkspace, device), tuning,
                       choose)) {
      return;
    }
  } else if (matmul.a.dtype == DType::f32 && std::min(c.rows, c.columns) >= kLeastForGemm &&
             cpu::has_gemm() && (tuning == cuda::Tuning::never || is_own_gemm_faster(frame))) {
    return multiply_on_cpu(a, b, c, bias, addend);
  }
  if (call.node->op == Op::scaled_matmul) return emulate_scaled(frame, call);
  multiply_with_aten(frame, matmul);
}

} // namespace hotpass::runtime
