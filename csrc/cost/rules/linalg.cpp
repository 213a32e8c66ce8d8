// Factorizations, solvers and FFTs, by the leading terms of their textbook operation counts. They
// have FLOPs but no MACs, which are kept for the products of a network's layers.
#include <algorithm>
#include <cmath>

#include "cost/rule.h"

namespace flopsx::cost {
namespace {

struct Matrices {
  explicit Matrices(const Operand& operand)
      : batch(operand.leading(2)),
        large(std::max(operand.size(-2), operand.size(-1))),
        small(std::min(operand.size(-2), operand.size(-1))) {}

  const Count batch, large, small;
};

// The factor is in thirds of n^3.
void cubic(const Call& call, Cost& cost) {
  const Matrices a(call[0]);
  cost.other_flops = a.batch * (call.factor * a.small * a.small * a.small / 3);
}

// LU takes m n^2 - n^3 / 3. The factor is 2 for Householder QR, and for forming its Q.
Count elimination(const Matrices& a, unsigned factor) {
  return a.batch * (factor * a.small * a.small * (3 * a.large - a.small) / 3);
}

void factorize(const Call& call, Cost& cost) {
  cost.other_flops = elimination(Matrices(call[0]), call.factor);
}

void qr(const Call& call, Cost& cost) {
  cost.other_flops = elimination(Matrices(call[0]), call.result().numel == 0 ? 2 : 4);
}

// Each element of the solution is multiplied with one row of each triangular matrix. The factor is
// the number of those matrices.
void substitute(const Call& call, Cost& cost) {
  cost.other_flops = call.result().numel * call[0].size(-1) * call.factor;
}

void solve(const Call& call, Cost& cost) {
  substitute(call, cost);
  cost.other_flops += elimination(Matrices(call[0]), 1);
}

void least_squares(const Call& call, Cost& cost) {
  const Matrices a(call[0]);
  cost.other_flops = elimination(a, 2) + 4 * a.large * call.result().numel;
}

void symmetric_eigen(const Call& call, Cost& cost) {
  const Matrices a(call[0]);
  cost.other_flops = a.batch * ((call[1].is_set() ? 27 : 4) * a.small * a.small * a.small / 3);
}

void singular_values(const Call& call, Cost& cost) {
  const Matrices a(call[0]);
  const bool vectors = call[1].is_set();
  cost.other_flops =
      vectors ? a.batch * a.small * a.small * (14 * a.large + 8 * a.small) : elimination(a, 4);
}

// Operands: self, dim. A complex transform takes 5 N log2 N, and one to or from a real signal half
// of that. N is then the real signal's length, since its spectrum is one-sided.
void fft(const Call& call, Cost& cost) {
  const Operand& signal = call[0].complex ? call.result() : call[0];
  Count length = 1;
  for (const Operand& dim : call[1].list()) length *= signal.size(dim.integer);
  if (length == 0) return;
  cost.in_real_arithmetic = true;
  const double flops = (signal.complex ? 5 : 2.5) * static_cast<double>(signal.numel) *
                       std::log2(static_cast<double>(length));
  cost.other_flops = static_cast<Count>(std::round(flops));
}

}  // namespace

void add_linalg_rules(Rules& rules) {
  rules.add("cholesky linalg_cholesky_ex linalg_ldl_factor_ex", {cubic, "0", 1});
  rules.add("cholesky_inverse", {cubic, "0", 2});
  rules.add("linalg_inv_ex", {cubic, "0", 6});
  rules.add("linalg_eigvals _linalg_eigvals", {cubic, "0", 30});
  rules.add("linalg_eig", {cubic, "0", 75});
  rules.add("linalg_lu linalg_lu_factor_ex _linalg_det _linalg_slogdet", {factorize, "0", 1});
  rules.add("geqrf linalg_householder_product", {factorize, "0", 2});
  rules.add("linalg_qr", {qr, "0"});
  rules.add("ormqr", {substitute, "input2", 4});
  rules.add("linalg_solve_triangular", {substitute, "self", 1});
  rules.add("triangular_solve", {substitute, "A", 1});
  rules.add("linalg_lu_solve linalg_ldl_solve cholesky_solve _cholesky_solve_helper",
            {substitute, "LU|LD|input2|A", 2});
  rules.add("_linalg_solve_ex", {solve, "A", 2});
  rules.add("linalg_lstsq", {least_squares, "0"});
  rules.add("_linalg_eigh", {symmetric_eigen, "A compute_v"});
  rules.add("_linalg_svd", {singular_values, "A compute_uv"});
  rules.add("_fft_c2c _fft_r2c _fft_c2r", {fft, "self dim"});

  // These call the ops above and matrix multiplications, a data-dependent number of times.
  rules.add("linalg_matrix_exp linalg_pinv", {});
}

}  // namespace flopsx::cost
