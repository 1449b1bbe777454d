#include "ompi/mca/osc/vrdma/windows/target.hpp"

namespace vrdma::windows {
namespace {

Bytes data_of(Bytes message) {
    return message.subspan(sizeof(AccessHead) + load<AccessHead>(message).rows * sizeof(Rows));
}

Rows rows_at(Bytes message, std::size_t number) {
    return load<Rows>(message.subspan(sizeof(AccessHead) + number * sizeof(Rows)));
}

/// `longest` is the size limit of any message, which also bounds a reply.
bool is_well_formed(Bytes message, std::size_t longest) {
    if (message.size() < sizeof(AccessHead)) {
        return false;
    }
    const auto access = load<AccessHead>(message);
    if (access.rows > (message.size() - sizeof(AccessHead)) / sizeof(Rows) ||
        access.size > longest - sizeof(Reply) || access.change.response > Response::old_data) {
        return false;
    }
    std::uint64_t in_rows = 0;
    for (std::size_t number = 0; number < access.rows && in_rows <= access.size; ++number) {
        const Rows rows = rows_at(message, number);
        in_rows +=
            rows.width > 0 && rows.height > 0 ? std::uint64_t{rows.width} * rows.height : longest;
    }
    const std::size_t copies = access.change.effect == effect::compare_and_swap ? 2
                               : access.change.effect == effect::none           ? 0
                                                                                : 1;
    return (access.rows == 0 || in_rows == access.size) &&
           data_of(message).size() == copies * access.size;
}

/// Empty for an accumulate that is to be done on the host: a short one, one that fetches,
/// or one whose origin does not round as the GPU does.
std::optional<cuda_reg::Reduction> reduction_for(Host& host, const AccessHead& access,
                                                 const Payload& target) {
    constexpr std::size_t shortest = 256;
    if (access.change.effect < effect::first_reduction ||
        access.change.response == Response::old_data || access.size < shortest ||
        access.change.mode != FloatMode::standard ||
        (target.layout != nullptr && target.layout->table() == nullptr)) {
        return std::nullopt;
    }
    const std::optional<cuda_reg::Reduction> reduction =
        host.device_reduction(access.change.effect, access.change.type);
    const std::size_t alignment =
        target.packing(0, {target.base, target.size}, false, false).alignment();
    return reduction && reduction->element <= alignment ? reduction : std::nullopt;
}

}  // namespace

Error Target::attach(Window& window, const Payload& memory) noexcept {
    const std::uint64_t start = to_wire(memory.base);
    const auto later = window.regions.lower_bound(start + std::max<std::size_t>(memory.size, 1));
    if (later != window.regions.begin()) {
        const auto& [other_start, other] = *std::prev(later);
        if (other_start == start || other_start + other.payload.size > start) {
            return Error::attach;
        }
    }
    window.regions.emplace(start, Region{memory});
    return Error::none;
}

Error Target::detach(Window& window, const void* base) noexcept {
    const auto entry = window.regions.extract(to_wire(base));
    if (!entry) {
        return Error::range;
    }
    for (Memory* memory : entry.mapped().registrations) {
        if (memory != nullptr) {
            transport_.deregister_memory(*memory);
        }
    }
    return Error::none;
}

Region* Target::region_of(Window& window, std::uint64_t address, std::uint64_t size) noexcept {
    const auto later = window.regions.upper_bound(address);
    if (later == window.regions.begin()) {
        return nullptr;
    }
    auto& [start, region] = *std::prev(later);
    const std::uint64_t offset = address - start;
    return offset <= region.payload.size && size <= region.payload.size - offset ? &region
                                                                                 : nullptr;
}

std::optional<Payload> Target::memory_at(Window& window, std::uint64_t address,
                                         std::uint64_t size) noexcept {
    if (const Region* region = region_of(window, address, size)) {
        return Payload{from_wire(address), size, nullptr, region->payload.device};
    }
    for (std::uint64_t next = address; next - address < size;) {
        const Region* region = region_of(window, next, 1);
        if (region == nullptr || region->payload.device != nullptr) {
            return std::nullopt;
        }
        next = to_wire(region->payload.base) + region->payload.size;
    }
    return Payload{from_wire(address), size};
}

std::optional<Payload> Target::place_of(Window& window, Bytes message, Layout& layout) noexcept {
    const auto access = load<AccessHead>(message);
    if (access.rows > 0) {
        return place_of_rows(window, message, layout = {});
    }
    return access.size > 0 ? memory_at(window, access.address, access.size) : Payload{};
}

std::optional<Payload> Target::place_of_rows(Window& window, Bytes message,
                                             Layout& layout) noexcept {
    const auto access = load<AccessHead>(message);
    std::optional<Payload> first;
    for (std::size_t number = 0; number < access.rows; ++number) {
        const Rows rows = rows_at(message, number);
        std::int64_t to_last = 0;
        if (__builtin_mul_overflow(rows.stride, rows.height - 1, &to_last) ||
            to_last == INT64_MIN) {
            return std::nullopt;
        }
        const auto found = memory_at(window, rows.address + std::min<std::int64_t>(to_last, 0),
                                     std::uint64_t{rows.width} + std::abs(to_last));
        if (!found || (first && first->device != found->device)) {
            return std::nullopt;
        }
        first = first.value_or(*found);
        layout.add(static_cast<std::ptrdiff_t>(rows.address - to_wire(first->base)), rows.width,
                   rows.height, rows.stride);
    }
    return Payload{first->base, access.size, &layout, first->device};
}

void Target::reply(Partner& to, const AccessHead& access, const Payload& old_data) noexcept {
    if (access.change.response != Response::none) {
        const Reply reply{access.window, std::exchange(to.was_refused, false) ? 1U : 0U};
        tell(transport_, to.peer, tag::reply, reply,
             access.change.response == Response::old_data ? old_data : Payload{});
    }
}

void Target::apply_on_host(Partner& from, Bytes message, const Payload& target) noexcept {
    const auto access = load<AccessHead>(message);
    if (access.change.effect == effect::none) {
        reply(from, access, target);
        return;
    }
    // The reply is sent last, because it tells the origin that the change is visible to all.
    const Bytes old_data =
        access.change.response == Response::old_data ? effects_.gather(target) : Bytes{};
    from.was_refused |= !effects_.apply(from.window.host, access.change, data_of(message), target);
    reply(from, access, Payload::of(old_data));
}

[[gnu::flatten]] bool Target::on_access(Partner& from, Bytes message) noexcept {
    if (!is_well_formed(message, transport_.services().settings.max_message)) {
        return false;
    }
    Window& window = from.window;
    const std::optional<Payload> target = place_of(window, message, layout_);
    if (!window.jobs.empty() || (target && target->device != nullptr)) [[unlikely]] {
        add_job(from, message);
    } else if (target) {
        apply_on_host(from, message, *target);
    } else {
        from.was_refused = true;
        reply(from, load<AccessHead>(message), {});
    }
    return true;
}

void Target::add_job(Partner& from, Bytes message) noexcept {
    if (std::ranges::count(with_jobs_, &from.window) == 0) {
        with_jobs_.push_back(&from.window);
    }
    from.window.jobs.push_back({&from, {message.begin(), message.end()}});
}

void Target::end_job(Window& window, Result result) noexcept {
    Window::Job& job = window.jobs.front();
    job.from->was_refused = job.from->was_refused || result != Result::done;
    reply(*job.from, load<AccessHead>(job.message), {job.old_data.data(), job.old_data.size()});
    window.jobs.pop_front();
    window.is_job_running = false;
}

bool Target::start_job(Window& window) noexcept {
    Window::Job& job = window.jobs.front();
    const auto access = load<AccessHead>(job.message);
    const std::optional<Payload> target = place_of(window, job.message, job.layout);
    if (!target) {
        end_job(window, Result::failed);
        return true;
    }
    if (target->device == nullptr) {
        apply_on_host(*job.from, job.message, *target);
        window.jobs.pop_front();
        return true;
    }
    Copier& copier = transport_.copier();
    if (copier.readiness(job.target = *target) == Result::pending) {
        return false;
    }
    const auto end = [this, &window](Result result) { end_job(window, result); };
    const std::optional<cuda_reg::Reduction> reduction =
        reduction_for(window.host, access, job.target);
    if (const Result state = reduction ? copier.kernel_readiness(*target->device) : Result::failed;
        state != Result::failed) {
        window.is_job_running =
            state == Result::done &&
            copier.accumulate(job.target, data_of(job.message), *reduction, end);
        return window.is_job_running;
    }
    window.is_job_running = true;
    if (access.change.effect == effect::replace && access.change.response != Response::old_data) {
        copier.write(job.target, 0, data_of(job.message), end);
        return true;
    }
    const auto change_and_write = [&copier, &job, end](Result result, Bytes bytes) {
        job.old_data.assign(bytes.begin(), bytes.end());
        std::vector<std::byte> changed = job.old_data;
        if (result == Result::done &&
            !Effects::apply(job.from->window.host, load<AccessHead>(job.message).change,
                            data_of(job.message), changed.data())) {
            result = Result::failed;
        }
        if (result == Result::done && changed != job.old_data) {
            copier.write(job.target, 0, changed, end);
        } else {
            end(result);
        }
    };
    window.is_job_running = copier.read(job.target, 0, access.size, change_and_write);
    return window.is_job_running;
}

int Target::progress() noexcept {
    int started = 0;
    std::erase_if(with_jobs_, [&](Window* window) {
        while (!window->jobs.empty() && !window->is_job_running && start_job(*window)) {
            ++started;
        }
        return window->jobs.empty();
    });
    return started;
}

void Target::on_locate(Partner& from, const Signal& signal) noexcept {
    Window& window = from.window;
    Region* region = window.is_dynamic        ? region_of(window, signal.address, signal.size)
                     : window.regions.empty() ? nullptr
                                              : &window.regions.begin()->second;
    Location location{window.id, 0, 0, window.unit, {}};
    if (region != nullptr) {
        const bool for_verbs = from.peer.lane.traits.needs_registration;
        Memory*& memory = region->registrations.at(for_verbs ? 1 : 0);
        memory = memory != nullptr ? memory : &transport_.expose(region->payload, for_verbs);
        location = {window.id, to_wire(memory->base), memory->size, window.unit, memory->handle};
    } else if (window.is_dynamic && memory_at(window, signal.address, signal.size)) {
        location = {window.id, signal.address, signal.size, window.unit, {}};
    }
    tell(transport_, from.peer, tag::location, location);
}

}  // namespace vrdma::windows
