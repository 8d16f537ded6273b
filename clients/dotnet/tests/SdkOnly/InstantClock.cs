namespace Draftline.Client.Tests;

/// <summary>Jumps over each wait, and notes it.</summary>
internal sealed class InstantClock : TimeProvider
{
    public List<double> WaitsMs { get; } = [];

    public override DateTimeOffset GetUtcNow() => DateTimeOffset.UnixEpoch.AddMilliseconds(WaitsMs.Sum());

    public override ITimer CreateTimer(TimerCallback callback, object? state, TimeSpan dueTime, TimeSpan period)
    {
        WaitsMs.Add(dueTime.TotalMilliseconds);
        return System.CreateTimer(callback, state, TimeSpan.Zero, period);
    }
}
