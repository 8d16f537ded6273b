using System.Reflection;

namespace Draftline.Client.Tests;

/// <summary>Marks a test that leaves the servers unfit for the others.</summary>
[AttributeUsage(AttributeTargets.Method)]
internal sealed class RunsLastAttribute : Attribute;

/// <summary>Runs each public method of each class whose name ends in Tests.</summary>
internal static class Runner
{
    // Only keeps a failure from hanging.
    private static readonly TimeSpan Limit = TimeSpan.FromMinutes(2);

    private static async Task<int> Main()
    {
        var tests = typeof(Runner).Assembly.GetTypes()
            .Where(type => type.Name.EndsWith("Tests", StringComparison.Ordinal))
            .SelectMany(type => type.GetMethods(BindingFlags.Public | BindingFlags.Static))
            .OrderBy(test => test.IsDefined(typeof(RunsLastAttribute)))
            .ToList();
        var failed = 0;
        foreach (var test in tests)
        {
            var name = $"{test.DeclaringType!.Name}.{test.Name}";
            try
            {
                var running = test.Invoke(null, BindingFlags.DoNotWrapExceptions, null, null, null);
                await (running as Task ?? Task.CompletedTask).WaitAsync(Limit);
                Console.WriteLine($"ok      {name}");
            }
            catch (Exception failure)
            {
                failed++;
                Console.WriteLine($"FAILED  {name}\n{failure}");
            }
        }

        Console.WriteLine($"{tests.Count - failed} passed, {failed} failed");
        return failed == 0 && tests.Count > 0 ? 0 : 1;
    }
}
