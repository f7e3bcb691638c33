"""The thread pool, which runs a list of kernels without returning to Python.

Each thread starts on its own stretch of a kernel's items, so data tends to stay on one core from
layer to layer, and then takes what is left of the others'. A kernel ends when its items are done,
not when every thread has checked in: a thread that has lost its core holds nobody up unless it
was at work. A waiting thread watches only its own stretch, so a small kernel hands over to few.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport getpid


cdef extern from "cpu.h" nogil:
    enum:
        FLUSH_DENORMALS
    bint has_avx2()
    bint has_avx512()
    void spin_hint()
    uint64_t float_mode()
    void set_float_mode(uint64_t mode)
    int64_t atomic_get(int64_t* p)
    void atomic_set(int64_t* p, int64_t value)
    int64_t atomic_add(int64_t* p, int64_t value)
    bint atomic_swap(int64_t* p, int64_t expected, int64_t value)

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass
    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void**)
    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_cond_init(pthread_cond_t*, void*)
    int pthread_cond_wait(pthread_cond_t*, pthread_mutex_t*)
    int pthread_cond_broadcast(pthread_cond_t*)
    int sched_yield()

cdef enum:
    SPINS = 200    # a waiting thread spins this often, then offers its core to others
    YIELDS = 2000  # this often, and then sleeps
    CLAIM = 6      # a thread takes this part of a stretch at a time, so that a slow core is never left with much

claim = CLAIM  # for benchmarks/simulator.py


cdef class Kernel:
    """Work cut into items that may run in any order, on any thread, with the same result."""

    def __cinit__(self):
        self.grain = 1
        self.tables = []

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        pass


cdef class ItemRange(Kernel):
    """Some of a kernel's items as one, so that benchmarks/simulator.py can time them."""

    cdef Kernel whole
    cdef index first, last

    def __init__(self, Kernel whole not None, index first, index last):
        if not 0 <= first <= last <= whole.items:
            raise ValueError(f"the kernel has {whole.items} items")
        self.whole, self.first, self.last, self.items, self.scratch = whole, first, last, 1, whole.scratch

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        self.whole.run(self.first, self.last, scratch)


cdef class Clock:
    """All that a step's random numbers depend on. Kernels read it each time they run."""


cdef class Pace:
    """What changes from one update to the next. Kernels read it each time they run."""


cdef struct Worker:
    int64_t stretch  # the unclaimed items, as first << 32 | last
    int64_t stopping
    char[128] apart  # keeps each stretch on a cache line of its own
    Team* team
    index number
    pthread_t thread

cdef struct Team:
    void* kernel
    int64_t grain
    int64_t crew  # the threads that have been given a stretch
    char* scratch
    index scratch_each
    index size
    Worker* workers
    char[128] apart
    int64_t undone
    char[128] aside
    int64_t sleepers
    pthread_mutex_t mutex
    pthread_cond_t wake


cdef index drain(Team* team, index me, index owner) noexcept nogil:
    """Claim and run a stretch's items, my own from the front and another's from the back. Returns how many."""
    cdef int64_t seen, first, last, count, rest, done = 0
    cdef int64_t* stretch = &team.workers[owner].stretch
    while True:
        seen = atomic_get(stretch)
        first, last = seen >> 32, seen & 0x7fffffff
        if first == last:
            return done
        count = min(last - first, max((last - first) // CLAIM, atomic_get(&team.grain)))
        if owner == me:
            rest = (first + count) << 32 | last
        else:
            rest = first << 32 | (last - count)
            first = last - count
        # Only a successful claim pins the kernel, so it must not be read any earlier.
        if atomic_swap(stretch, seen, rest):
            (<Kernel>team.kernel).run(first, first + count, team.scratch + me * team.scratch_each)
            done += count


cdef void work(Team* team, index me) noexcept nogil:
    cdef index turn, done, crew = max(atomic_get(&team.crew), me + 1)
    for turn in range(crew):
        done = drain(team, me, (me + turn) % crew)
        if done and not atomic_add(&team.undone, -done):
            return


cdef inline void pause(index waited) noexcept nogil:
    if waited < SPINS:
        spin_hint()
    else:
        sched_yield()


cdef inline bint is_called(Worker* me) noexcept nogil:
    cdef int64_t seen = atomic_get(&me.stretch)
    return seen >> 32 != seen & 0x7fffffff or atomic_get(&me.stopping)


cdef void* serve(void* argument) noexcept nogil:
    cdef Worker* me = <Worker*>argument
    cdef Team* team = me.team
    cdef index waited
    set_float_mode(float_mode() | FLUSH_DENORMALS)
    while not atomic_get(&me.stopping):
        for waited in range(SPINS + YIELDS):
            if is_called(me):
                break
            pause(waited)
        else:
            pthread_mutex_lock(&team.mutex)
            atomic_add(&team.sleepers, 1)
            if not is_called(me):  # after any wake it spins again, as the next kernel is near
                pthread_cond_wait(&team.wake, &team.mutex)
            atomic_add(&team.sleepers, -1)
            pthread_mutex_unlock(&team.mutex)
        work(team, me.number)
    return NULL


cdef void wake(Team* team) noexcept nogil:
    if atomic_add(&team.sleepers, 0):  # unlike a plain read, it cannot pass the stores before it
        pthread_mutex_lock(&team.mutex)
        pthread_cond_broadcast(&team.wake)
        pthread_mutex_unlock(&team.mutex)


cdef void share(Team* team, Kernel kernel) noexcept nogil:
    cdef int64_t items = kernel.items, crew = min(team.size, (items + kernel.grain - 1) // kernel.grain)
    cdef index i, waited = 0
    if crew <= 1:
        kernel.run(0, items, team.scratch)
        return
    team.kernel = <void*>kernel
    atomic_set(&team.grain, kernel.grain)
    atomic_set(&team.crew, crew)
    atomic_set(&team.undone, items)
    for i in range(crew - 1, -1, -1):
        atomic_set(&team.workers[i].stretch, (items * i // crew) << 32 | items * (i + 1) // crew)
    wake(team)
    work(team, 0)
    while atomic_get(&team.undone):
        pause(waited)
        waited += 1


cdef double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec


cdef class Program:
    """Kernels to run one after another."""

    cdef readonly tuple kernels
    cdef readonly index scratch  # bytes for each thread
    cdef void** pointers

    def __cinit__(self, kernels):
        cdef Kernel kernel
        self.kernels = tuple(kernels)
        self.pointers = <void**>calloc(len(self.kernels) + 1, sizeof(void*))
        if not self.pointers:
            raise MemoryError
        for i, kernel in enumerate(self.kernels):
            self.pointers[i] = <void*>kernel
            self.scratch = max(self.scratch, (kernel.scratch + 127) // 128 * 128)

    def __dealloc__(self):
        free(self.pointers)


cdef class ThreadPool:
    """`threads` threads, the caller's among them. It serves one caller, in the process that made it."""

    cdef Team team
    cdef index started
    cdef readonly index threads
    cdef readonly long process

    def __cinit__(self, index threads):
        cdef Worker* worker
        self.process = getpid()
        self.threads = self.team.size = threads
        self.team.workers = <Worker*>calloc(threads, sizeof(Worker))
        if not self.team.workers:
            raise MemoryError
        pthread_mutex_init(&self.team.mutex, NULL)
        pthread_cond_init(&self.team.wake, NULL)
        # Where the system refuses a thread, the others take its items.
        while self.started + 1 < threads:
            worker = &self.team.workers[self.started + 1]
            worker.team, worker.number = &self.team, self.started + 1
            if pthread_create(&worker.thread, NULL, serve, worker):
                break
            self.started += 1

    def __dealloc__(self):
        cdef index i
        if self.started and self.process == getpid():  # a forked child has no threads to stop
            for i in range(self.started):
                atomic_set(&self.team.workers[i + 1].stopping, 1)
            wake(&self.team)
            for i in range(self.started):
                pthread_join(self.team.workers[i + 1].thread, NULL)
        free(self.team.workers)

    def run(self, Program program, size_t scratch, size_t seconds=0):
        """Run a program. `scratch` is the address of `threads * program.scratch` aligned bytes.

        `seconds`, if given, is the address of a double for each kernel, to which its time is added.
        """
        cdef index i = 0
        cdef double start = 0
        cdef uint64_t mode = float_mode()
        self.team.scratch, self.team.scratch_each = <char*>scratch, program.scratch
        with nogil:
            set_float_mode(mode | FLUSH_DENORMALS)
            while program.pointers[i]:
                if seconds:
                    start = now()
                share(&self.team, <Kernel>program.pointers[i])
                if seconds:
                    (<double*>seconds)[i] += now() - start
                i += 1
            set_float_mode(mode)


def instruction_sets():
    """The builds that this processor can run, fastest first."""
    runs = {"avx512": has_avx512(), "avx2": has_avx2(), "baseline": True}
    return [name for name in runs if runs[name]]
