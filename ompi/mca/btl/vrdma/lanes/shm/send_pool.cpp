#include "lanes/shm/send_pool.hpp"

#include <utility>

#include "cuda_reg/round_up.hpp"
#include "lanes/shm/segment.hpp"

namespace vrdma::shm {

SendPool::SendPool(std::byte* memory, std::size_t max_message)
    : memory_(memory), block_size_(block_size_for(max_message)) {
    for (std::vector<Holder>& holders : holders_) {
        holders.reserve(4);
    }
}

std::size_t SendPool::block_size_for(std::size_t max_message) noexcept {
    return cuda_reg::whole_pages(std::max(max_message, std::size_t{68} << 10U));
}

void SendPool::reclaim() noexcept {
    free_ = 0;
    for (std::size_t block = 0; block < block_count; ++block) {
        if (block == block_) {
            continue;
        }
        std::erase_if(holders_[block], [](const Holder& holder) {
            const bool is_over =
                holder.reader == nullptr || holder.reader->ring->has_passed(holder.until);
            if (is_over && holder.reader != nullptr) {
                --holder.reader->blocks;
            }
            return is_over;
        });
        free_ += holders_[block].empty() ? 1 : 0;
    }
}

bool SendPool::allows(const Reader& reader, std::size_t blocks) noexcept {
    const auto is_fair = [&] {
        return reader.blocks + (reader.turn != turn_ ? 1 : 0) + 2 * blocks <= free_;
    };
    if (!is_fair()) {
        reclaim();
    }
    return is_fair();
}

bool SendPool::has_room(const Reader& reader, std::size_t count, std::size_t size) noexcept {
    const std::size_t in_a_block = block_size_ / cuda_reg::round_up(size, RingLayout::line);
    return allows(reader, (count + in_a_block - 1) / in_a_block);
}

/// Blocks are taken in turn, as some cores take twice as long over memory that they have just used.
/// But a block that was never touched costs memory, so one joins the round only if none there is
/// free.
std::size_t SendPool::next_free_block() noexcept {
    const std::size_t round =
        std::max(touched_, processor.has_fast_string_copy ? block_count / 4 : 3 * block_count / 4);
    for (const bool may_reclaim : {true, false}) {
        for (std::size_t step = 1; step < round; ++step) {
            if (const std::size_t block = (block_ + step) % round; holders_[block].empty()) {
                return block;
            }
        }
        if (may_reclaim) {
            reclaim();
        }
    }
    assert(round < block_count);
    return round;
}

std::byte* SendPool::reserve(const Reader& reader, std::size_t size) noexcept {
    if (used_ + size <= block_size_) {
        return reader.turn == turn_ || allows(reader, 0) ? memory_ + block_ * block_size_ + used_
                                                         : nullptr;
    }
    if (!allows(reader, 1)) {
        return nullptr;
    }
    block_ = next_free_block();
    --free_;
    ++turn_;
    if (block_ == touched_) {
        Segment::populate(memory_ + touched_++ * block_size_, block_size_);
    }
    used_ = 0;
    return memory_ + block_ * block_size_;
}

void SendPool::commit(Reader& reader, RingWriter& ring, Tag tag, std::size_t size) noexcept {
    last_ = std::exchange(used_, used_ + RingLayout::room_in_pool(tag, size));
    repeat(reader, ring, tag, size);
}

void SendPool::repeat(Reader& reader, RingWriter& ring, Tag tag, std::size_t size) noexcept {
    ring.commit_pointer(tag, block_ * block_size_ + last_, size);
    std::vector<Holder>& holders = holders_[block_];
    if (reader.turn != turn_) {
        reader = {&ring, reader.blocks + 1, turn_, holders.size()};
        holders.push_back({&reader, 0});
    }
    holders[reader.place].until = ring.position();
}

void SendPool::forget(Reader& reader) noexcept {
    for (std::vector<Holder>& holders : holders_) {
        for (Holder& holder : holders) {
            holder.reader = holder.reader != &reader ? holder.reader : nullptr;
        }
    }
    reader = {};
}

}  // namespace vrdma::shm
