#include "patches/arithmetic.hpp"

#include <cstring>
#include <mutex>

#include "openmpi/mpi.hpp"

namespace vrdma::patches {
namespace {

/// Signed and unsigned sums have the same bits, so this serves both.
template <typename Unsigned>
void add(const Unsigned* in, Unsigned* in_out, const int* count) noexcept {
    using Vector [[gnu::vector_size(16)]] = Unsigned;
    constexpr int width = sizeof(Vector) / sizeof(Unsigned);
    const int size = *count;
    int done = 0;
    for (Vector one{}, other{}; size - done >= width; done += width) {
        std::memcpy(&one, in + done, sizeof one);
        std::memcpy(&other, in_out + done, sizeof other);
        other += one;
        std::memcpy(in_out + done, &other, sizeof other);
    }
    for (; done < size; ++done) {
        in_out[done] += in[done];
    }
}

/// Other threads may be reducing, so this writes only what has yet to be mended.
template <typename T>
void mend(T& place, T right) {
    if (place != right) {
        place = right;
    }
}

template <typename Unsigned>
void mend_sum(const ompi_datatype_t* type) {
    mend(*ompi::function_of(MPI_SUM, *type), reinterpret_cast<void*>(add<Unsigned>));
}

}  // namespace

void mend_arithmetic() noexcept {
    static std::mutex mutex;
    const std::scoped_lock guard(mutex);
    mend_sum<std::uint8_t>(MPI_INT8_T);
    mend_sum<std::uint8_t>(MPI_UINT8_T);
    mend_sum<std::uint16_t>(MPI_INT16_T);
    mend_sum<std::uint16_t>(MPI_UINT16_T);
    static_assert(sizeof(MPI_Offset) == sizeof(std::int64_t) &&
                  sizeof(long) == sizeof(std::int64_t));
    mend(ompi_op_ddt_map[MPI_OFFSET->id], ompi_op_ddt_map[MPI_INT64_T->id]);
    mend(ompi_op_ddt_map[MPI_UNSIGNED_LONG->id], ompi_op_ddt_map[MPI_UINT64_T->id]);
}

}  // namespace vrdma::patches
