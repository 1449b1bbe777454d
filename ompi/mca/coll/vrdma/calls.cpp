#include "ompi/mca/coll/vrdma/calls.hpp"

namespace vrdma::coll::calls {
namespace {

using Use = Request::Use;

// With more ranks and shorter blocks than these, Open MPI's alltoall sends far fewer messages, by
// passing blocks on.
constexpr int most_ranks_for_short_blocks = 32;
constexpr std::size_t short_block = 1024;

bool is_in_place(const void* in) {
    return in == MPI_IN_PLACE;  // NOLINT: Open MPI's macro
}

std::size_t ranks_of(const Module& module) {
    return module.topology->size();
}

pml::Buffer block_of(const void* base, Counts counts, Displacements displacements, std::size_t rank,
                     Type type) {
    const std::ptrdiff_t extent = type->super.ub - type->super.lb;
    return {from_wire(to_wire(base) + ompi::displacement_at(displacements, rank) * extent),
            ompi::count_at(counts, rank), type};
}

/// Only MPI's own operations are sure to commute, and to be safe on the background thread. Pairs of
/// a value and an index may have padding, which the plans' pieces would not.
[[gnu::always_inline]] inline Request* make_reduction(Module& module, Kind kind, Type type,
                                                      ompi_op_t* op) {
    if (!ompi::is_predefined(op, *type) || (type->super.flags & OPAL_DATATYPE_FLAG_NO_GAPS) == 0) {
        return nullptr;
    }
    Request& request = Request::make(module, kind);
    request.set_reduction(op, type);
    return &request;
}

/// A reduction reads `in_count` elements, and writes `out_count`.
[[gnu::always_inline]] inline void set_operands(Request& request, const void* in,
                                                std::size_t in_count, void* out,
                                                std::size_t out_count, Type type) {
    Shape& shape = request.shape;
    // MPI forbids that they be the same, but Open MPI lets it pass for one element.
    shape.in_place = is_in_place(in) || (in == out && out_count > 0);
    if (shape.in_place) {
        shape.stages_input = shape.stages_output =
            !request.set_operand(output, {out, in_count, type}, Use::both);
    } else {
        shape.stages_input = !request.set_operand(input, {in, in_count, type}, Use::read);
        shape.stages_output = !request.set_operand(output, {out, out_count, type}, Use::written);
    }
}

/// Gives an allgather its input. A block that is longer than its slot is an error.
[[gnu::always_inline]] inline Request* with_own_block(Request& request, const pml::Buffer& own,
                                                      std::size_t expected) {
    request.shape.in_place = is_in_place(own.base);
    if (!request.shape.in_place) {
        request.set_operand(input, own, Use::read);
        request.is_mismatched = own.size() > expected;
        request.shape.shortfall = expected - std::min(expected, own.size());
    }
    return &request;
}

}  // namespace

Request* barrier(Module& module) {
    return &Request::make(module, Kind::barrier);
}

Request* bcast(Module& module, void* data, Count count, Type type, int root) {
    Request& request = Request::make(module, Kind::bcast);
    const pml::Buffer buffer{data, static_cast<std::size_t>(count), type};
    request.shape.root = root;
    request.shape.size = buffer.size();
    request.set_operand(output, buffer, root == module.topology->me() ? Use::read : Use::written);
    return &request;
}

Request* reduce(Module& module, const void* in, void* out, Count count, Type type, ompi_op_t* op,
                int root) {
    Request* request = make_reduction(module, Kind::reduce, type, op);
    if (request != nullptr) {
        request->shape.root = root;
        request->shape.size = count * type->super.size;
        set_operands(*request, in, count, out, root == module.topology->me() ? count : 0, type);
    }
    return request;
}

Request* allreduce(Module& module, const void* in, void* out, Count count, Type type,
                   ompi_op_t* op) {
    Request* request = make_reduction(module, Kind::allreduce, type, op);
    if (request != nullptr) {
        request->shape.size = count * type->super.size;
        set_operands(*request, in, count, out, count, type);
    }
    return request;
}

Request* reduce_scatter(Module& module, const void* in, void* out, Counts counts, Type type,
                        ompi_op_t* op) {
    Request* request = make_reduction(module, Kind::reduce_scatter, type, op);
    if (request != nullptr) {
        for (std::size_t rank = 0; rank < ranks_of(module); ++rank) {
            request->sizes.push_back(ompi::count_at(counts, rank) * type->super.size);
        }
        set_operands(*request, in, ompi::sum_of(counts, ranks_of(module)), out,
                     ompi::count_at(counts, module.topology->me()), type);
    }
    return request;
}

Request* reduce_scatter_block(Module& module, const void* in, void* out, Count count, Type type,
                              ompi_op_t* op) {
    Request* request = make_reduction(module, Kind::reduce_scatter, type, op);
    if (request != nullptr) {
        request->shape.size = count * type->super.size;
        set_operands(*request, in, count * ranks_of(module), out, count, type);
    }
    return request;
}

Request* allgather(Module& module, const void* in, Count in_count, Type in_type, void* out,
                   Count out_count, Type out_type) {
    Request& request = Request::make(module, Kind::allgather);
    request.shape.size = out_count * out_type->super.size;
    request.set_operand(output, {out, out_count * ranks_of(module), out_type},
                        is_in_place(in) ? Use::both : Use::written);
    return with_own_block(request, {in, static_cast<std::size_t>(in_count), in_type},
                          request.shape.size);
}

Request* allgatherv(Module& module, const void* in, Count in_count, Type in_type, void* out,
                    Counts counts, Displacements displacements, Type out_type) {
    Request& request = Request::make(module, Kind::allgather);
    const Use use = is_in_place(in) ? Use::both : Use::written;
    std::size_t all = 0;
    for (std::size_t rank = 0; rank < ranks_of(module); ++rank) {
        const std::size_t count = ompi::count_at(counts, rank);
        request.sizes.push_back(count * out_type->super.size);
        request.shape.lists_blocks |=
            count > 0 && std::cmp_not_equal(ompi::displacement_at(displacements, rank), all);
        all += count;
    }
    if (request.shape.lists_blocks) {
        for (std::size_t rank = 0; rank < ranks_of(module); ++rank) {
            request.set_operand(listed_block(rank),
                                block_of(out, counts, displacements, rank, out_type), use);
        }
    } else {
        request.set_operand(output, {out, all, out_type}, use);
    }
    return with_own_block(request, {in, static_cast<std::size_t>(in_count), in_type},
                          request.sizes[module.topology->me()]);
}

Request* alltoall(Module& module, const void* in, Count in_count, Type in_type, void* out,
                  Count out_count, Type out_type) {
    const std::size_t size = out_count * out_type->super.size;
    if (is_in_place(in) ||
        (module.topology->size() > most_ranks_for_short_blocks && size < short_block)) {
        return nullptr;
    }
    Request& request = Request::make(module, Kind::alltoall);
    request.shape.size = size;
    const std::size_t sent = in_count * in_type->super.size;
    request.is_mismatched = sent > size;
    request.shape.shortfall = size - std::min(size, sent);
    request.set_operand(input, {in, in_count * ranks_of(module), in_type}, Use::read);
    request.set_operand(output, {out, out_count * ranks_of(module), out_type}, Use::written);
    return &request;
}

Request* alltoallv(Module& module, const void* in, Counts in_counts, Displacements in_displacements,
                   Type in_type, void* out, Counts out_counts, Displacements out_displacements,
                   Type out_type) {
    if (is_in_place(in)) {
        return nullptr;
    }
    Request& request = Request::make(module, Kind::alltoall);
    const auto add = [&](const void* base, Counts counts, Displacements displacements, Type type,
                         Use use) {
        for (std::size_t rank = 0; rank < ranks_of(module); ++rank) {
            const pml::Buffer block = block_of(base, counts, displacements, rank, type);
            request.set_operand(listed_block(request.sizes.size()), block, use);
            request.sizes.push_back(block.size());
        }
    };
    add(in, in_counts, in_displacements, in_type, Use::read);
    add(out, out_counts, out_displacements, out_type, Use::written);
    const std::size_t me = module.topology->me();
    request.is_mismatched = request.sizes[me] > request.sizes[ranks_of(module) + me];
    return &request;
}

}  // namespace vrdma::coll::calls
